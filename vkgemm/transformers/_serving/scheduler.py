"""Chooses each step's tokens, and finds room for them. Those who came first keep their room."""

from collections import deque
from collections.abc import Callable
from itertools import islice

from vkgemm._backend import ceil_div, next_power_of_two
from vkgemm.transformers._generation.paged_steps import drawn_in_row
from vkgemm.transformers._serving.prefixes import FIRST_PAGE, PagePool, SavedStates, extend_keys
from vkgemm.transformers._serving.sequence import Sequence
from vkgemm.transformers._state.pages import Chunk, PagedStore


class Scheduler:
    def __init__(
        self, store: PagedStore, step_tokens: int, most: int, shares: bool, fail: Callable[[Sequence, str], None]
    ) -> None:
        """At most `most` sequences run. `fail` must `remove` its sequence."""
        self._store, self._step_tokens, self._most, self._shares, self._fail = store, step_tokens, most, shares, fail
        self._page, self.pool = store.page_size, PagePool(store.pages - FIRST_PAGE)
        self._saved = SavedStates(range(store.rows, store.rows + store.saved_rows))
        self.waiting, self.running = deque[Sequence](), list[Sequence]()
        self.model = 0  # of the last step

    def add(self, sequence: Sequence) -> None:
        if len(sequence.tokens) >= (room := self.pool.size * self._page):
            self._fail(
                sequence, f"the prompt has {len(sequence.tokens):,} tokens, and the cache holds at most {room:,}"
            )
        else:
            self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self.pool.release(sequence.pages)
            sequence.pages, sequence.computed = [], 0
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def next_step(self) -> dict[Sequence, Chunk]:
        """Answers come before prompts, so that a long prompt slows the others and never stops them."""
        running = len(self.running)
        for each in list(self.running):
            self._make_room(each)
        if self._store.rows:
            self._close_gaps()
        has_room, left, step = len(self.running) == running, self._step_tokens, {}
        own = self._take_turn()
        ready = deque(sorted(own, key=lambda each: each.unread > 1))
        while left and (sequence := ready.popleft() if ready else has_room and self._admit()):
            ahead = (stop - sequence.computed for stop in sequence.stops if stop > sequence.computed)
            if count := min(left, sequence.unread, *ahead):
                step[sequence], left = self._chunk_of(sequence, count), left - count
        return step

    def _take_turn(self) -> list[Sequence]:
        """A step runs one model, so those that have work take turns. Gives the next one's running sequences."""
        models = {each.request.model for each in (*self.running, *islice(self.waiting, 1))}
        self.model = min(models, key=lambda each: (each <= self.model, each), default=self.model)
        return [each for each in self.running if each.request.model == self.model]

    def _close_gaps(self) -> None:
        """A step is as large as its last row of states asks, so rows move down where that makes it smaller."""
        for each in self.running:
            if each.row >= next_power_of_two(len(self.running)):
                self._store.copy_states(each.row, row := self._idle_row())
                each.row = row

    def _idle_row(self) -> int:
        return min(set(range(self._store.rows)) - {each.row for each in self.running})

    def _chunk_of(self, sequence: Sequence, count: int) -> Chunk:
        start, sequence.computed = sequence.computed, sequence.computed + count
        known = sequence.drawn_row is None
        tokens = sequence.tokens[start : start + count] if known else [drawn_in_row(sequence.drawn_row or 0)]
        return Chunk(tokens, start, sequence.pages)

    def reserve(self, sequence: Sequence, tokens: int) -> bool:
        """Gives it pages for so many tokens in all, if there are enough."""
        pages = self.pool.take((), max(ceil_div(tokens, self._page) - len(sequence.pages), 0))
        sequence.pages += pages or []
        return pages is not None

    def _make_room(self, sequence: Sequence) -> None:
        """For its next token. The newest sequence is set aside, to start anew from whatever is still cached."""
        while sequence.pages and not self.reserve(sequence, sequence.computed + sequence.unread):
            if len(self.running) == 1:
                self._fail(sequence, f"the answer has filled the KV cache of {self.pool.size * self._page:,} tokens")
            else:
                self.waiting.appendleft(newest := self.running[-1])
                self.remove(newest)

    def _admit(self) -> Sequence | None:
        if not self.waiting or len(self.running) == self._most or self.waiting[0].request.model != self.model:
            return None
        sequence, page = self.waiting[0], self._page
        extend_keys(keys := sequence.keys, sequence.tokens, page, sequence.request.model)
        usable = keys[: (len(sequence.tokens) - 1) // page * self._shares]  # the last token's logits are needed
        shared = self.pool.find(usable)
        found = kept = len(shared)
        if found < len(usable) and any(self._is_coming(usable[found], found, each) for each in self.running):
            return None
        while self._store.rows and kept and keys[kept - 1] not in self._saved:
            kept -= 1
        if not (pages := self.pool.take(shared[:kept], ceil_div(len(sequence.tokens), page) - kept)):
            if not self.running:  # it was set aside, and has grown since
                self._fail(sequence, f"the answer has filled the KV cache of {self.pool.size * page:,} tokens")
            return None
        sequence.pages, sequence.computed, sequence.published = pages, kept * page, kept
        sequence.cached = sequence.cached if sequence.answered else sequence.computed
        if self._store.rows:
            self._start_states(sequence, kept, found)
        self.running.append(self.waiting.popleft())
        return sequence

    def _is_coming(self, key: bytes, place: int, other: Sequence) -> bool:
        """Whether another is about to publish this page, as the first of a request's several answers is."""
        return other.keys[place : place + 1] == [key] and place >= other.published

    def _start_states(self, sequence: Sequence, kept: int, found: int) -> None:
        """They are saved where the next turn will start, and where this prompt leaves one that others have too."""
        sequence.row = self._idle_row()
        self._store.copy_states(self._saved.use(sequence.keys[kept - 1]) if kept else None, sequence.row)
        request = sequence.request
        turn_end = len(request.tokens) - 1 if request.turn_end is None else request.turn_end
        sequence.stops = frozenset({turn_end - turn_end % self._page, found * self._page} if self._shares else ())

    def note_step(self, sequence: Sequence, start: int) -> None:
        """Once a step from `start` is queued, and its tokens are known, later ones may share what it computes."""
        page, end = self._page, sequence.computed
        if not self._shares or end // page == start // page:
            return
        extend_keys(keys := sequence.keys, sequence.tokens, page, sequence.request.model)
        for place in range(start // page, end // page):
            self.pool.publish(keys[place], sequence.pages[place])
        sequence.published = end // page
        is_in_answer = end > len(sequence.request.tokens) and end % page == 0
        if self._store.rows and (is_in_answer or end in sequence.stops):
            after = keys[end // page - 2] if is_in_answer and end > page else None
            if (row := self._saved.row_for(keys[end // page - 1], after)) is not None:
                self._store.copy_states(sequence.row, row)
