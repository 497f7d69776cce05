"""What sequences with the same start share: pages of keys and values, and saved recurrent states.

A page's key stands for its model and the tokens up to its end. What no sequence uses stays until its room is needed.
"""

import hashlib
from array import array
from collections.abc import Iterable, Sequence
from itertools import takewhile

FIRST_PAGE = 1  # padding and trial steps have the one before


def extend_keys(keys: list[bytes], tokens: Sequence[int], page_size: int, model: int) -> None:
    """Adds the keys of any further whole pages. No two models share one."""
    for end in range((len(keys) + 1) * page_size, len(tokens) + 1, page_size):
        page = array("i", tokens[end - page_size : end]).tobytes()
        keys.append(hashlib.blake2b((keys[-1] if keys else model.to_bytes(16)) + page, digest_size=16).digest())


class PagePool:
    def __init__(self, pages: int) -> None:
        self.size = pages
        self._empty = list(reversed(range(FIRST_PAGE, FIRST_PAGE + pages)))
        self._idle: dict[int, None] = {}  # published and unused, the oldest first
        self._users = [0] * (FIRST_PAGE + pages)
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the first keys, up to one that has none."""
        return [self._pages[each] for each in takewhile(self._pages.__contains__, keys)]

    def take(self, shared: Sequence[int], count: int) -> list[int] | None:
        """The shared pages and so many new ones, or None if there are too few."""
        if count > self.free - sum(each in self._idle for each in shared):
            return None
        for page in shared:
            self._idle.pop(page, None)
        pages = [*shared, *(self._empty.pop() if self._empty else self._evict() for _ in range(count))]
        for page in pages:
            self._users[page] += 1
        return pages

    def publish(self, key: bytes, page: int) -> None:
        if key not in self._pages:
            self._pages[key], self._keys[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # a prefix's end is of no use without its start, and so goes first
            self._users[page] -= 1
            if not self._users[page] and page in self._keys:
                self._idle[page] = None
            elif not self._users[page]:
                self._empty.append(page)

    def _evict(self) -> int:
        page = next(iter(self._idle))
        del self._idle[page], self._pages[self._keys.pop(page)]
        return page


class SavedStates:
    """Rows of the recurrent states, by the key of the page at whose end they were saved."""

    def __init__(self, rows: range) -> None:
        self._empty = list(rows)
        self._rows: dict[bytes, int] = {}  # the oldest first
        self._passing: set[bytes] = set()  # which a later state of the same answer replaces

    def __contains__(self, key: bytes) -> bool:
        return key in self._rows

    def use(self, key: bytes) -> int:
        self._passing.discard(key)
        row = self._rows[key] = self._rows.pop(key)
        return row

    def row_for(self, key: bytes, after: bytes | None = None) -> int | None:
        """Where to save a state, or None if it is saved already or there are no rows. `after` is the last key."""
        if key in self._rows or not (self._empty or self._rows):
            return None
        if after in self._passing or not self._empty:
            old = after if after is not None and after in self._passing else next(iter(self._rows))
            self._passing.discard(old)
            self._empty.append(self._rows.pop(old))
        if after is not None:
            self._passing.add(key)
        row = self._rows[key] = self._empty.pop()
        return row
