"""Gives a layer its fused way when it comes to our device, and takes that away when it leaves.

Only the one instance changes. No class does, and so no model on another device.
"""

import itertools
import weakref

import torch
from torch.nn import Module
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

import vkgemm as vg
from vkgemm.torch._compat import (
    Kernel,
    after_moves,
    call_in_full,
    call_override,
    has_function_modes,
    is_of_diffusers,
    kernel_functions_of,
    override_call,
    serve_diffusers,
    serve_stop_checks,
)
from vkgemm.torch._device.tensors import is_ours
from vkgemm.torch._eager import diffusers
from vkgemm.torch._eager.layers import is_as_written, way_of
from vkgemm.torch._eager.stop_check import LateStopCheck

_OWN_WAY = "_vkgemm_way"
# Of the layers that have a way but no parameter of their own: a loader's new parameter is the only sign of their move.
_owners = weakref.WeakKeyDictionary[Module, weakref.ref[Module]]()


class FusedCall:
    """What calling a layer does while it is on our device."""

    def __init__(self, module: Module, way: Kernel) -> None:
        self._module, self._way = weakref.ref(module), way  # a cycle would keep the weights on the device

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """None in a copy or a pickle, for a layer that keeps all of its attributes there."""
        return type(None), ()

    def __call__(self, *args: object, **kwargs: object) -> object:
        module = self._module()
        assert module is not None
        if not torch.compiler.is_compiling() and is_as_written(module) and not has_function_modes():
            try:
                return self._way(module, *args, **kwargs)
            except vg.UnsupportedError:
                pass
        return call_in_full(module, *args, **kwargs)


def watch_modules() -> None:
    after_moves(_review)
    register_module_module_registration_hook(_on_new_child)
    register_module_parameter_registration_hook(_on_new_parameter)


def give_way(module: Module, way: Kernel) -> None:
    """For one layer and its copies, where no class tells."""
    vars(module)[_OWN_WAY] = way
    _review(module)


def _ways_in(module: Module) -> dict[Module, Kernel]:
    if own := vars(module).get(_OWN_WAY) or diffusers.way_of(module):
        return {module: own}
    return {each: way for each in (module, *kernel_functions_of(module)) if (way := way_of(each))}


def _review(module: Module, is_here: bool = False) -> None:
    if not (ways := _ways_in(module)):
        is_here = is_here or any(map(is_ours, module.parameters(recurse=False)))
    else:
        is_here = is_here or any(map(is_ours, module.parameters()))
        _owners.update(dict.fromkeys(module.children(), weakref.ref(module)))
    for each, way in ways.items():
        if is_here and call_override(each) is None:
            override_call(each, FusedCall(each, way))
        elif not is_here and isinstance(call_override(each), FusedCall):
            override_call(each, None)
    if is_here:
        serve_stop_checks(LateStopCheck, LateStopCheck.is_supported)
    if is_of_diffusers(module) and any(map(is_ours, itertools.islice(module.parameters(), 1))):
        serve_diffusers(module, diffusers.rope)


def _on_new_child(parent: Module, name: str, child: Module | None) -> None:
    if child is not None and not torch.compiler.is_compiling():  # slicing a ModuleList comes here too
        _review(child)


def _on_new_parameter(module: Module, name: str, parameter: torch.nn.Parameter) -> None:
    if is_ours(parameter) and not torch.compiler.is_compiling():
        owner = _owners[module]() if module in _owners else None
        for each in (module, owner):
            if each is not None:
                _review(each, is_here=True)
