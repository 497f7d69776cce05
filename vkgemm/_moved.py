"""Pickles name a class or function by its module, so the modules of earlier releases stay importable.

A class that a public object holds, such as any part of a `Plan`, needs a row here when it moves.
"""

import sys
from importlib import import_module

MOVED = {
    "_array": "_engine.array",
    "_caps": "_core.caps",
    "_device": "_engine.device",
    "_discovery": "_engine.discovery",
    "_errors": "_core.errors",
    "_gguf": "_weights.gguf",
    "_gguf.model": "_weights.gguf.model",
    "_graph": "_engine.graph",
    "_groups": "_weights.groups",
    "_kv_cache": "_ops.kv_cache",
    "_layout": "_plan.layout",
    "_profile": "_engine.profile",
    "_quantized": "_weights.quantized",
}
# Functions that left a module which is still there: the old module, the name, and the new module.
MOVED_FUNCTIONS = (
    ("_ops.rowwise", "argmax", "_ops.general.reductions"),
    ("_weights.quantized", "concatenate", "_ops.general.joining"),
)


def keep_old_modules_importable() -> None:
    sys.modules.update({f"vkgemm.{old}": import_module(f"vkgemm.{new}") for old, new in MOVED.items()})
    for old, name, new in MOVED_FUNCTIONS:
        setattr(import_module(f"vkgemm.{old}"), name, getattr(import_module(f"vkgemm.{new}"), name))
