"""What the device touches of transformers, which it never imports: its marks on layers, and its check for a stop."""

import functools
import sys
from collections.abc import Iterable
from types import ModuleType

import torch
from torch.nn import Module

from vkgemm.torch._compat.backend import NAME
from vkgemm.torch._compat.operators import Kernel, patch


def kernel_name_of(module: Module) -> str | None:
    """The mark by which transformers says that a kernel may replace this very class's `forward`."""
    return vars(type(module)).get("kernel_layer_name")


def kernel_functions_of(module: Module) -> Iterable[Module]:
    """The marked functions that a layer calls, such as rope. Each layer has a module of its own for each."""
    functions: dict[str, Module] = vars(module).get("_kernel_funcs", {})
    return functions.values()


def serve_stop_checks(ours: Kernel, is_ours_supported: Kernel) -> None:
    """Makes `generate` use our check on our device, for which it has no hook. Before its import this does nothing.

    The two take the arguments of its `DeferredStopCheck`, and those of that class's `is_supported` after the device.
    """
    if (generation := sys.modules.get("transformers.generation.utils")) and hasattr(generation, "DeferredStopCheck"):
        _replace_check(generation, ours, is_ours_supported)


@functools.cache
def _replace_check(generation: ModuleType, ours: Kernel, is_ours_supported: Kernel) -> None:
    theirs = generation.DeferredStopCheck

    def make(input_ids: torch.Tensor, *args: object, **kwargs: object) -> object:
        return (ours if input_ids.device.type == NAME else theirs)(input_ids, *args, **kwargs)

    def is_supported(device: torch.device, *args: object, **kwargs: object) -> object:
        check: Kernel = is_ours_supported if device.type == NAME else functools.partial(theirs.is_supported, device)
        return check(*args, **kwargs)

    vars(make)["is_supported"] = is_supported
    patch(generation, "DeferredStopCheck", make)
