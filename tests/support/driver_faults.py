"""Replaces calls of the Vulkan driver, so that no test has to provoke a real fault."""

import importlib
import sys
from contextlib import contextmanager
from functools import partial

import pytest

from vkgemm._runtime import binding


class Overlay:
    """cffi's library is read-only, so the runtime's modules get this in its place."""

    def __init__(self, library, name, replacement):
        self._library = library
        setattr(self, name, partial(replacement, getattr(library, name)))

    def __getattr__(self, name):
        return getattr(self._library, name)


@contextmanager
def replaced(name, replacement):
    """`replacement` gets the driver's own function, and then the arguments."""
    importlib.import_module("vkgemm._runtime.context")  # a module first imported later would keep the overlay
    overlay = Overlay(binding.lib, name, replacement)
    with pytest.MonkeyPatch.context() as patch:
        for module_name, module in list(sys.modules.items()):
            if module_name.startswith("vkgemm._runtime.") and hasattr(module, "lib"):
                patch.setattr(module, "lib", overlay)
        yield


def failing(name, result):
    return replaced(name, lambda *_: getattr(binding.lib, result))
