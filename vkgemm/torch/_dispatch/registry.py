"""Gives each of ATen's operators its kernel: a way of ours, or else PyTorch's decomposition, or else the CPU."""

import threading
from collections.abc import Callable
from functools import partial

import torch

import vkgemm as vg
from vkgemm.torch._compat import Kernel, decomposition_of, without_autocast
from vkgemm.torch._device.errors import require, with_torch_errors
from vkgemm.torch._device.tensors import require_dtype
from vkgemm.torch._dispatch.dispatch_cache import run_cached
from vkgemm.torch._dispatch.fallback import run_on_cpu
from vkgemm.torch._dispatch.signatures import Args, Kwargs, Signature, flattened

Way = Callable[[Signature, Args, Kwargs], object]  # it may raise `UnsupportedError`
NO_KERNEL = "the device has no kernel for it"
BOTH_SIDES_OF_AUTOGRAD = ("PrivateUse1", "AutogradPrivateUse1")

_library = torch.library.Library("aten", "IMPL")  # its kernels last as long as it does
_running = threading.local()


def register_kernel(name: str, kernel: Kernel, *keys: str) -> None:
    """For a kernel that serves every call by itself."""
    for key in keys or ("PrivateUse1",):
        _library.impl(name, kernel, key)


def register_way(signature: Signature, way: Way | None, is_repeatable: bool, complex_steps: Kernel | None) -> None:
    """For a way that leaves some calls to the CPU. With none, the operator's decomposition serves, if it has one."""
    if way is None and (steps := decomposition_of(signature.op)):
        way = partial(run_steps, steps)
    kernel = partial(_dispatch, signature, way, complex_steps)
    draws = torch.Tag.nondeterministic_seeded in signature.op.tags
    register_kernel(signature.name, partial(run_cached, kernel) if way and is_repeatable and not draws else kernel)


def run_steps(steps: Kernel, signature: Signature, args: Args, kwargs: Kwargs) -> object:
    """The way of an operator that is written in terms of others."""
    running = vars(_running).setdefault("operators", set())
    require(signature not in running, NO_KERNEL)  # some of PyTorch's steps end in the very operator that they are of
    try:
        running.add(signature)
        with without_autocast():  # the operator has had its own casts, if it is to have any
            result = steps(*args, **kwargs)
    except NotImplementedError:  # PyTorch's steps decline in either of these ways
        result = NotImplemented
    finally:
        running.discard(signature)
    require(result is not NotImplemented, "PyTorch has no steps for these arguments")
    return result


def _require_computable(value: object) -> None:
    if isinstance(value, torch.Tensor) and (value.ndim or not value.is_cpu or value.is_complex()):
        require_dtype(value.dtype)
        require(not value.is_neg(), "a tensor is a negated view")
    elif isinstance(value, torch.dtype | complex):
        require_dtype(value if isinstance(value, torch.dtype) else torch.complex64)


@with_torch_errors
def _dispatch(
    signature: Signature, way: Way | None, complex_steps: Kernel | None, /, *args: object, **kwargs: object
) -> object:
    reason = NO_KERNEL
    if way:
        try:
            if complex_steps and any(torch.is_tensor(each) and each.is_complex() for each in flattened(args, kwargs)):
                return run_steps(complex_steps, signature, args, kwargs)
            for value in flattened(args, kwargs):
                _require_computable(value)
            return way(signature, args, kwargs)
        except vg.UnsupportedError as error:
            reason = str(error)
    return run_on_cpu(signature, args, kwargs, reason)
