"""Patches a library when it is first imported, so that only those who use it wait for its import."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

Notice = Callable[[ModuleType], None]


class _Watcher(MetaPathFinder):
    def __init__(self, name: str, notice: Notice) -> None:
        self._name, self._notice, self._is_asking = name, notice, False

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if fullname != self._name or self._is_asking:
            return None
        self._is_asking = True  # the other finders. Python locks each name while it is found
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._is_asking = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_notice(module: ModuleType) -> None:
                execute(module)
                self._notice(module)

            vars(spec.loader)["exec_module"] = execute_and_notice
        return spec


def after_import(name: str, notice: Notice) -> None:
    """At once, if the module has been imported."""
    if module := sys.modules.get(name):
        notice(module)
    else:
        sys.meta_path.insert(0, _Watcher(name, notice))
