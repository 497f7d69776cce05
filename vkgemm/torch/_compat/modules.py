"""What `torch.nn.Module` keeps to itself: its tables, its hooks and its way of calling `forward`."""

import functools
from collections.abc import Callable, Mapping

from torch.nn import Module
from torch.nn.modules import module as _module

from vkgemm.torch._compat.operators import Kernel, patch

GLOBAL_FORWARD_HOOKS: tuple[Mapping[int, object], ...] = (
    _module._global_forward_hooks,
    _module._global_forward_pre_hooks,
)
_GLOBAL_HOOKS = (*GLOBAL_FORWARD_HOOKS, _module._global_backward_hooks, _module._global_backward_pre_hooks)


def children_of(module: Module) -> Mapping[str, Module | None]:
    """A module's own table of children, which is far quicker than its `__getattr__`."""
    return module._modules


def forward_hooks_of(module: Module) -> tuple[Mapping[int, object], ...]:
    return module._forward_hooks, module._forward_pre_hooks


def tables_of(module: Module) -> tuple[Mapping[str, object], ...]:
    """The tables that hold a module's children, parameters and buffers."""
    return module._modules, module._parameters, module._buffers


def is_bare(module: Module) -> bool:
    """Whether calling a module runs its class's `forward`, and nothing more."""
    state = vars(module)
    if state["_forward_hooks"] or state["_forward_pre_hooks"] or "forward" in state or any(_GLOBAL_HOOKS):
        return False
    return not (state["_backward_hooks"] or state["_backward_pre_hooks"])


def call_override(module: Module) -> Kernel | None:
    """What runs in place of a module's hooks and `forward`, as after `module.compile()`."""
    return module._compiled_call_impl


def override_call(module: Module, call: Kernel | None) -> None:
    """Sets that for one module. Copies and pickles leave it out, and `torch.compile` does not look at it."""
    if call:
        vars(module)["_compiled_call_impl"] = call
    else:
        del vars(module)["_compiled_call_impl"]


def call_in_full(module: Module, *args: object, **kwargs: object) -> object:
    """Runs a module's hooks and its `forward`, whatever overrides them."""
    return module._call_impl(*args, **kwargs)


def after_moves(notice: Callable[[Module], None]) -> None:
    """Calls `notice` on each module that has been moved, cast, copied or unpickled. PyTorch has no hook for these."""

    def noticed(method: Kernel) -> Kernel:
        @functools.wraps(method)
        def call(module: Module, *args: object, **kwargs: object) -> object:
            result = method(module, *args, **kwargs)
            notice(module)
            return result

        return call

    for name in ("_apply", "__setstate__"):
        patch(Module, name, noticed(getattr(Module, name)))
