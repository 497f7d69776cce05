"""Context managers that Ctrl-C cannot leave open.

Python may raise KeyboardInterrupt as `__exit__` starts, before any `try` in it. But the `with` statement holds the
bound `__exit__` from before `__enter__` until the block is over, so that object's death marks the end in every case.
"""

import weakref
from collections.abc import Hashable
from functools import partial
from types import MethodType, TracebackType
from typing import TYPE_CHECKING, Any


class _WatchedExit:
    def __get__(self, scope: "Scope | None", owner: type["Scope"]) -> Any:
        if scope is None:
            return owner._exit
        bound = MethodType(owner._exit, scope)
        scope._held_exit = weakref.ref(bound)
        return bound


class Scope:
    """A subclass calls `_open` in `__enter__`, and defines `_close`."""

    _held_exit: "weakref.ref[MethodType] | None" = None
    _remover: "weakref.ref[MethodType] | None" = None

    def _open(self, table: dict[Any, Any], key: Hashable, entry: object) -> None:
        """Put an entry in a table for as long as the block lasts."""
        bound = self._held_exit and self._held_exit()
        # The callback is C code, which no signal interrupts. Its argument, the reference, is `pop`'s default.
        self._remover = bound and weakref.ref(bound, partial(table.pop, key))
        self._table, self._key = table, key
        table[key] = entry

    def _close(self, entry: Any, failed: bool) -> None:
        raise NotImplementedError

    def _exit(self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None) -> None:
        entry, self._remover = self._table.pop(self._key), None
        self._close(entry, kind is not None)

    if TYPE_CHECKING:
        __exit__ = _exit
    else:
        __exit__ = _WatchedExit()
