"""What the device touches of diffusers, which it never imports: its list of devices that lack float64, and its rope."""

import functools
import sys

import torch

from vkgemm.torch._compat.backend import NAME
from vkgemm.torch._compat.operators import Kernel, patch


def is_of_diffusers(module: torch.nn.Module) -> bool:
    return type(module).__module__.startswith("diffusers.")


def serve_diffusers(module: torch.nn.Module, rope: Kernel) -> None:
    """For one of its layers, on our device. `rope` takes its `apply_rotary_emb`, and then that function's arguments."""
    # Its rope tables are then float32, as on Apple's GPUs.
    lacking = getattr(sys.modules.get("diffusers.utils.torch_utils"), "_DTYPE_UNSUPPORTED_DEVICES", None)
    if lacking and NAME not in lacking[torch.float64]:
        lacking[torch.float64] |= {NAME}
    source = sys.modules.get(type(module).__module__)
    theirs = getattr(source, "apply_rotary_emb", None)
    if theirs and theirs.__module__ == "diffusers.models.embeddings" and source is not sys.modules[theirs.__module__]:
        patch(source, "apply_rotary_emb", functools.partial(rope, theirs))
