"""Gives one kernel to each layer that transformers writes out in steps, but marks as one that a kernel may replace.

Eager steps cost the host far more than the GPU. The compiler finds the same layers by itself, so it sees the steps.
"""

import functools
from typing import Any

import torch

from vkgemm.torch._compat import NAME, Kernel
from vkgemm.torch._compat.stop_check import overlap_steps
from vkgemm.torch._compiler.layers import rotated
from vkgemm.torch._device.tensors import are_uniform, is_ours
from vkgemm.torch._dispatch.dispatch_cache import is_unwatched, needs_no_record, run_shortcut
from vkgemm.torch._fused.composites import any_rms_norm
from vkgemm.torch._fused.feed_forward import is_gated, run_gated


def _rms_norm(layer: Any, x: Any = None, *others: Any, **_: Any) -> Any:
    weight: Any = getattr(layer, "weight", None)
    if others or not (is_ours(x) and is_unwatched(x, weight)):
        return NotImplemented
    if x.dtype != torch.float32 and torch.is_autocast_enabled(NAME):  # which would widen the result
        return NotImplemented
    return any_rms_norm(x, weight.shape, weight, layer.variance_epsilon)


def _turned(q: Any, k: Any, cos: Any, sin: Any, is_backward: bool) -> tuple[Any, ...]:
    if is_backward:  # the transpose of the forward map
        sin = -sin.roll(sin.shape[-1] // 2, -1)
    return tuple(rotated(each, cos[:, None], sin[:, None], each.dim_order(), each.dtype) for each in (q, k))


class _Rope(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, cos: Any, sin: Any, is_backward: bool) -> Any:
        ctx.save_for_backward(cos, sin)
        ctx.is_backward = is_backward
        return run_shortcut(_turned, q, k, cos, sin, is_backward)

    @staticmethod
    def backward(ctx: Any, dq: Any, dk: Any) -> Any:
        return *_Rope.apply(dq, dk, *ctx.saved_tensors, not ctx.is_backward), None, None, None


def _rope(_: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 4 or not (is_ours(args[0]) and is_unwatched(*args)):
        return NotImplemented
    if needs_no_record(*args):
        return run_shortcut(_turned_if_fit, *args)
    return _Rope.apply(*args, False) if needs_no_record(*args[2:]) and _fit(*args) else NotImplemented


def _turned_if_fit(q: Any, k: Any, cos: Any, sin: Any) -> Any:
    return _turned(q, k, cos, sin, False) if _fit(q, k, cos, sin) else NotImplemented


def _fit(*args: Any) -> bool:
    q, k, cos, sin = (each.shape for each in args)
    fit = len(q) == len(k) == 4 and cos == sin and q[2:] == k[2:] == cos[1:] and q[0] == k[0] and cos[0] in (1, q[0])
    return bool(fit) and q[3] % 2 == 0 and are_uniform(*args)


_WAYS: dict[Any, Kernel] = {"RMSNorm": _rms_norm, "rotary_pos_emb": _rope}


def _take_over(_: Any, __: str, module: Any) -> None:
    """The class changes and its instances do not, so their pickles need no vkgemm."""
    if torch.compiler.is_compiling():  # slicing a ModuleList comes here too
        return
    overlap_steps()
    for kind in map(type, (module, *getattr(module, "_kernel_funcs", {}).values())):
        if "forward" in vars(kind) and (way := _WAYS.get(vars(kind).get("kernel_layer_name"))):
            _wrap(kind, way)
    if is_gated(module):
        _wrap(module.__class__, run_gated)


@functools.cache
def _wrap(kind: Any, way: Kernel) -> None:
    in_steps = kind.forward

    @functools.wraps(in_steps)
    def forward(*args: Any, **kwargs: Any) -> Any:
        result = NotImplemented if torch.compiler.is_compiling() else way(*args, **kwargs)
        return in_steps(*args, **kwargs) if result is NotImplemented else result

    kind.forward = forward


def watch_new_models() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_take_over)
