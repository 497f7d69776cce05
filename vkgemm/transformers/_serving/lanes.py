"""The two ways in which sequences advance: many in one step on pages, or one at a time on a cache of its own."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
from transformers import BatchFeature, DynamicCache, PreTrainedModel

import vkgemm as vg
from vkgemm._backend import ceil_div
from vkgemm.torch._device.errors import require
from vkgemm.torch._device.faults import raise_faults
from vkgemm.torch._device.tensors import as_array
from vkgemm.transformers._compat.models import POSITION_SHIFT
from vkgemm.transformers._generation.forward import forward_of
from vkgemm.transformers._generation.paged_steps import PagedSteps, padded_counts
from vkgemm.transformers._generation.prefixes import common_length
from vkgemm.transformers._generation.slot_steps import MOST_TOKENS
from vkgemm.transformers._serving.guesses import Guesses
from vkgemm.transformers._serving.memory import store_for, try_step
from vkgemm.transformers._serving.requests import Load, Sizes
from vkgemm.transformers._serving.sampling import Drawn, Rows, Sampler
from vkgemm.transformers._serving.scheduler import Scheduler
from vkgemm.transformers._serving.sequence import Sequence
from vkgemm.transformers._state.cache import croppable_to, new_cache
from vkgemm.transformers._state.pages import Chunk

MOST_REQUESTS = 128  # in a step
SPARE_ROW = 1  # of the recurrent states, while one sequence runs alone in the first
_NO_CHUNK = Chunk((), 0, ())


class Results(Protocol):
    """Either call may end the sequence, and so `remove` it from its lane."""

    def give(self, sequence: Sequence, drawn: Drawn) -> None: ...

    def fail(self, sequence: Sequence, cause: str) -> None: ...


class Batched:
    """A step is queued before the last one's tokens are read, and its draw after, so that grammars can see them."""

    def __init__(
        self, models: list[PreTrainedModel], sizes: Sizes, longest: int, results: Results, sampler: Sampler
    ) -> None:
        """It raises `UnsupportedError` for a model whose steps cannot be batched. All of them use the same pages."""
        forward = forward_of(model := models[0])
        require(forward, "it has no recorded steps")
        assert forward
        runner, tokens = forward.runner(), sizes.step_tokens or MOST_TOKENS
        require(not runner.refusal, runner.refusal or "")
        requests = min(sizes.requests or MOST_REQUESTS, tokens)
        store = store_for(model, runner, sizes, tokens, requests, longest, len(models))
        self._steps, self._longest = [PagedSteps(each, store, tokens) for each in models], longest
        self._store = store
        self._most = min(store.rows or requests, requests)
        for each in self._steps:
            try_step(each, 1, 1)  # so that a model that cannot be batched says so now
        self._scheduler = Scheduler(store, tokens, self._most, sizes.shares_prefixes, results.fail)
        self._results, self._sampler = results, sampler
        self._drawing: tuple[Rows, Callable[[], dict[int, Drawn]]] | None = None
        drafts = getattr(vars(model).get("generate"), "drafts", None)
        self._guesses = Guesses(drafts, model) if drafts else None
        self.remove = self._scheduler.remove

    def add(self, sequence: Sequence) -> None:
        self._steps[sequence.request.model].may_have_changed = True
        self._scheduler.add(sequence)

    def warm_ups(self) -> list[Callable[[], object]]:
        """Trial runs, which record and compile what would otherwise hold up requests. None may run beside those."""
        width = min(ceil_div(self._longest, self._store.page_size), self._store.pages)
        counts = padded_counts(self._most)
        general = [run for steps in self._steps for run in steps.add_general_graphs(self._most, width)]
        fitted = [partial(try_step, steps, rows, min(rows, self._most)) for steps in self._steps for rows in counts]
        return [*fitted, *general] * 2  # all compile before the first is captured

    @property
    def load(self) -> Load:
        scheduler, page = self._scheduler, self._store.page_size
        used = scheduler.pool.size - scheduler.pool.free
        return Load(len(scheduler.running), len(scheduler.waiting), used * page, scheduler.pool.size * page)

    @property
    def running(self) -> list[Sequence]:
        return list(self._scheduler.running)

    def step(self) -> None:
        guesses, count, drafts = self._guesses, 0, []
        if guesses and self._drafts_due(guesses):  # they seem worth a wait for the newest token
            if self._drawing:
                self._read()
                guesses.follow(self._lone())
            count = self._drafts_due(guesses)
        lone = self._lone()
        if guesses and count and lone and lone.unread == 1 and self._scheduler.reserve(lone, len(lone.tokens) + count):
            drafts = guesses.draft(count)
        if lone and drafts:
            self._check(lone, drafts)
        else:
            self._plain_step()
        if guesses:
            guesses.follow(self._lone(), len(drafts))

    def _lone(self) -> Sequence | None:
        scheduler = self._scheduler
        return scheduler.running[0] if len(scheduler.running) == 1 and not scheduler.waiting else None

    def _drafts_due(self, guesses: Guesses) -> int:
        lone, store, most = self._lone(), self._store, self._steps[0].most_tokens
        if lone and store.rows:  # the states are saved where a page ends, so no step may pass that
            most = 0 if lone.row else min(most, store.rows, store.page_size - lone.computed % store.page_size)
        return guesses.count_for(lone, most - 1) if lone else 0

    def _check(self, sequence: Sequence, drafts: list[int]) -> None:
        """Each drafted place has a row of logits, and draws just as a plain step would."""
        steps, store, start, count = self._steps[sequence.request.model], self._store, sequence.computed, len(drafts)
        chunks = [Chunk([sequence.tokens[-1], *drafts], start, sequence.pages)]
        chunks += [Chunk((), start + 1 + place, (), count - place) for place in range(count)]
        store.copy_states(0, SPARE_ROW)
        drawn = self._sampler.draw(dict.fromkeys(range(len(chunks)), sequence), *steps.logits_of(chunks))()
        for row, draft in zip([*range(1, len(chunks)), 0], [*drafts, None], strict=True):
            sequence.computed += 1
            self._scheduler.note_step(sequence, sequence.computed - 1)
            self._results.give(sequence, drawn[row])
            if sequence.is_done:
                return
            if drawn[row].token != draft:
                break
        if store.rows and row:  # a recurrent state cannot drop a token, so the next step has the accepted ones again
            store.copy_states(SPARE_ROW, 0)
            sequence.computed = start
        elif self._guesses:
            self._guesses.note_hidden(sequence, steps.hidden, sequence.computed - start)

    def _plain_step(self) -> None:
        step = self._scheduler.next_step()
        steps = self._steps[self._scheduler.model]
        rows = {each.row if steps.store.rows else place: each for place, each in enumerate(step)}
        chunks = [step[rows[row]] if row in rows else _NO_CHUNK for row in range(max(rows, default=-1) + 1)]
        try:
            outputs = steps.logits_of(chunks) if chunks else None
        finally:
            self._read()
        for each, chunk in step.items():
            if not each.is_done:
                self._scheduler.note_step(each, chunk.start)
                if self._guesses and len(chunks) == 1 and each is self._lone():
                    self._guesses.note_hidden(each, steps.hidden, len(chunk.tokens))
        drawing = {row: each for row, each in rows.items() if not each.is_done and not each.unread}
        if outputs and drawing:
            self._drawing = drawing, self._sampler.draw(drawing, *outputs, steps.drawn[: len(outputs[0])])
            for row, each in drawing.items():
                each.drawn_row = row

    def _read(self) -> None:
        (rows, read), self._drawing = self._drawing or ({}, dict), None
        for row, drawn in read().items():
            rows[row].drawn_row = None
            if not rows[row].is_done:
                self._results.give(rows[row], drawn)


class Alone:
    """For a prompt with images, and for a model that cannot be batched. It keeps the last text's cache."""

    def __init__(self, models: list[PreTrainedModel], results: Results, sampler: Sampler) -> None:
        self._models, self._results, self._sampler = models, results, sampler
        self._model = models[0]  # that filled the cache
        self._queue = deque[Sequence]()
        self._cache: DynamicCache | None = None
        self._held: list[int] = []  # the tokens in the cache, if they are only text
        self.add = self._queue.append

    @property
    def load(self) -> Load:
        return Load(len(self.running), max(len(self._queue) - 1, 0))

    @property
    def running(self) -> list[Sequence]:
        return list(self._queue)[:1]

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._queue:
            self._queue.remove(sequence)

    @torch.no_grad()
    def step(self) -> None:
        if not self._queue:
            return
        sequence = self._queue[0]
        if (model := self._models[sequence.request.model]) is not self._model:
            self._model, self._held = model, []
        images = dict(sequence.request.image_inputs)
        inputs = {} if sequence.computed else self._start(sequence, images)
        ids = torch.tensor([sequence.tokens[sequence.computed :]], device=model.device)
        self._held = []  # a pass that is cut short leaves the layers with different lengths
        logits = model(input_ids=ids, cache=self._cache, use_cache=True, logits_to_keep=1, **inputs).logits
        sequence.computed, scores = len(sequence.tokens), as_array(logits[:, -1].to(model.device))
        drawn = self._sampler.draw(
            {0: sequence}, scores, vg.full(1, sequence.computed, vg.int32, device=scores.device)
        )()
        raise_faults(scores.device)
        self._held = [] if images else sequence.tokens.copy()
        self._results.give(sequence, drawn[0])

    def _start(self, sequence: Sequence, images: dict[str, object]) -> dict[str, object]:
        common = 0 if images else common_length(self._held, sequence.tokens[:-1])
        kept = croppable_to(self._cache, common) if self._cache and common else 0
        if self._cache and 0 < kept < len(self._held):
            self._cache.crop(kept - len(self._held))
        if not kept:
            self._cache = new_cache(self._model)
            if vars(self._model.base_model).get(POSITION_SHIFT) is not None:  # which the last image left
                vars(self._model.base_model)[POSITION_SHIFT] = None
        sequence.computed = sequence.cached = kept
        return dict(BatchFeature(images).to(self._model.device))
