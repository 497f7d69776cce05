"""Whether a layer still runs the code that its library wrote. Only then can anything else stand in for it.

A user's code may read any value and have any effect. It can come in through a class, or through any function that a
method names, so each of those names is watched.
"""

import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from operator import contains, getitem, is_
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import NamedTuple

from torch.nn import Module

# Their layers compute from their attributes and their arguments alone.
_LIBRARIES = {"torch", "transformers", "diffusers", "kernels", "accelerate", "peft", "numpy", "vkgemm"}
_LIBRARIES |= sys.stdlib_module_names
_LIBRARIES -= {"unittest"}  # which has mocks


class _Entries(NamedTuple):
    tables: list[Mapping[str, object]]
    names: list[str]


class CodeSnapshot:
    def __init__(self) -> None:
        self.obstacle: str | None = None  # the first code that is not a library's
        self._present, self._absent = _Entries([], []), _Entries([], [])
        self._values: list[object] = []  # of those that are present
        self._seen: set[tuple[object, ...]] = set()

    def is_current(self) -> bool:
        """Each step of a model and each eager layer asks, so the loops are Python's own."""
        try:
            return all(map(is_, map(getitem, *self._present), self._values)) and not any(map(contains, *self._absent))
        except KeyError:
            return False

    def watch_entry(self, table: Mapping[str, object], name: str) -> None:
        """Any entry of a dict, which must stay the very same object, or stay absent."""
        entries = self._present if name in table else self._absent
        entries.tables.append(table)
        entries.names.append(name)
        self._values += [table[name]] if name in table else []

    def watch_method(self, kind: type, name: str) -> None:
        """Each class up to the last that has the method counts, since any may be given it later."""
        owners = list(kind.__mro__[:-1])
        while owners and (name not in vars(owners[-1]) or (owners[-1] is Module and name == "forward")):
            owners.pop()
        for owner in owners:
            self._watch_name(owner, name, kind)

    def _watch_name(self, owner: type | ModuleType, name: str, kind: type) -> None:
        if not self._is_new(owner, name, kind):
            return
        if self._is_new(owner, name):
            self.watch_entry(vars(owner), name)
        value = vars(owner).get(name)
        if not is_library_code(value):
            self.obstacle = self.obstacle or f"{owner.__name__}.{name} is code from outside its library"
        if isinstance(value, Module):  # a function that transformers has marked
            self.watch_method(type(value), "forward")
        for function in _functions_in(value):
            home = sys.modules.get(function.__globals__["__name__"])
            if home and _holds_layers(home, kind):  # what they call elsewhere is the library's own business
                self._watch_calls(_names_in(function.__code__), home, kind)

    def _watch_calls(self, names: frozenset[str], home: ModuleType, kind: type) -> None:
        """Follows chains such as `nn.functional.silu`, whose parts are all among a function's names."""
        for name in names - _MODULE_METHODS:
            self.watch_method(kind, name)
        homes, seen = [home], {home}
        while homes:
            for name in names & vars(home := homes.pop()).keys():
                if not isinstance(inner := vars(home)[name], ModuleType):
                    self._watch_name(home, name, kind)
                elif inner not in seen:
                    homes.append(inner)
                    seen.add(inner)

    def _is_new(self, *key: object) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new


_MODULE_METHODS = set(vars(Module)) - {"forward"}  # such as `to`, which in a `forward` is a tensor's
_forwards: dict[tuple[type, str], CodeSnapshot] = {}


def has_library_forward(kind: type, method: str = "forward") -> bool:
    if not ((snapshot := _forwards.get((kind, method))) and snapshot.is_current()):
        snapshot = CodeSnapshot()
        snapshot.watch_method(kind, method)
        _forwards[kind, method] = snapshot
    return not snapshot.obstacle


def is_library_code(value: object) -> bool:
    """Whether a value is a library's code, or no code at all. `functools.wraps` copies a name, but not the globals."""
    homes = [each.__globals__.get("__name__", "") for each in _functions_in(value)]
    if not homes and callable(value) and not (isinstance(value, type | Module) or inspect.isroutine(value)):
        homes = [type(value).__module__]
    return all(each.partition(".")[0] in _LIBRARIES for each in homes)


def _holds_layers(home: ModuleType, kind: type) -> bool:
    owners = (each.__module__ for each in kind.__mro__ if each is not Module)
    return home.__name__.startswith("transformers.models.") or home.__name__ in owners


@functools.cache
def _names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that some code names."""
    return frozenset(code.co_names).union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))


def _functions_in(value: object, depth: int = 8) -> Iterator[FunctionType]:
    """A function, or that of a method or a property, and those that it wraps or closes over."""
    inner: list[object] = []
    if isinstance(value, MethodType | staticmethod | classmethod):
        inner = [value.__func__]
    elif isinstance(value, property | functools.partial):
        inner = [value.fget if isinstance(value, property) else value.func]
    elif isinstance(value, FunctionType):
        yield value
        cells = [each.cell_contents for each in value.__closure__ or () if CellType() != each]  # unless unset
        inner = list(
            {id(each): each for each in (vars(value).get("__wrapped__"), *cells) if each is not value}.values()
        )
    for each in inner if depth else ():
        yield from _functions_in(each, depth - 1)
