"""Replaces calls of the Vulkan driver, so that no test has to provoke a real fault."""

import importlib
import struct
import sys
from contextlib import contextmanager
from functools import partial

import pytest

from vkgemm._core import modules
from vkgemm._core.spirv import HEADER_WORDS, instructions
from vkgemm._engine.program import Step
from vkgemm._runtime import binding

OP_F_ADD, OP_F_MUL = 129, 133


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


def drop_dispatches(monkeypatch, kernel):
    """The kernel's dispatches write nothing."""
    record = Step.record
    monkeypatch.setattr(Step, "record", lambda step, *rest: _is_of(step.module, kernel) or record(step, *rest))


def miscompile(monkeypatch, kernel):
    """The kernel's pipelines add floats where they should multiply them."""
    spirv = modules.spirv

    def wrong_spirv(module):
        code, words = spirv(module), []
        if not _is_of(module, kernel):
            return code
        for opcode, (first, *operands) in instructions(code):
            words += [first - OP_F_MUL + OP_F_ADD if opcode == OP_F_MUL else first, *operands]
        return code[: 4 * HEADER_WORDS] + struct.pack(f"<{len(words)}I", *words)

    monkeypatch.setattr(modules, "spirv", wrong_spirv)


def _is_of(module, kernel):
    return module.partition(".")[0] == kernel
