"""`vkgemm::swiglu`: `gate * sigmoid(slope * gate) * up`, with one pass for it and one for each gradient.

Without `up`, x has both: as its halves or, with a `limit`, as its even and odd elements. A limit also caps the gate,
clamps `up` on both sides, and adds 1 to it.
"""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

import vkgemm as vg
from vkgemm._backend import Deferred, blank_like, defer
from vkgemm.torch._device.tensors import as_array, as_tensor
from vkgemm.torch._dispatch.dispatch_cache import can_bypass_autograd, run_cached
from vkgemm.torch._fused.operator import Context, FusedOperator, Gradients


def _parts(arrays: Sequence[vg.Array], limit: float | None) -> Sequence[vg.Array]:
    x, half = arrays[0], arrays[0].shape[-1] // 2
    return (
        arrays if len(arrays) == 2 else (x[..., :half], x[..., half:]) if limit is None else (x[..., ::2], x[..., 1::2])
    )


def _limited(gate: vg.Array, up: vg.Array, limit: float | None) -> tuple[Deferred, Deferred]:
    gates, values = defer(gate).astype(np.float32), defer(up).astype(np.float32)
    return (gates, values) if limit is None else (vg.minimum(gates, limit), vg.clip(values, -limit, limit) + 1)


def _forward(x: Tensor, up: Tensor | None, slope: float, limit: float | None) -> Tensor:
    gate, values = _parts([as_array(each) for each in (x, up) if each is not None], limit)
    gates, factors = _limited(gate, values, limit)
    return as_tensor(
        (gates * vg.sigmoid(gates if slope == 1 else gates * slope) * factors).astype(gate.dtype).evaluate()
    )


def _save(context: Context, _: Tensor, x: Tensor, up: Tensor | None, *numbers: object) -> None:
    context.save_for_backward(*(each for each in (x, up) if each is not None))
    context.numbers = numbers


def _gradients(context: Context, dy: Tensor) -> Gradients:
    given, (slope, limit) = context.saved_tensors, cast(tuple[float, float | None], context.numbers)
    if can_bypass_autograd((dy, *given)):
        return run_cached(_gradients_on_arrays, dy, given, slope, limit)
    with torch.enable_grad():  # in steps, which have derivatives of their own
        inputs = [each if each.requires_grad else each.detach().requires_grad_() for each in given]
        gate, up = cast(Sequence[Tensor], _parts(cast(Sequence[vg.Array], inputs), limit))
        gate, up = (gate, up) if limit is None else (gate.clamp(max=limit), up.clamp(-limit, limit) + 1)
        return torch.autograd.grad(gate * (gate * slope).sigmoid() * up, inputs, dy, create_graph=True)


def _gradients_on_arrays(dy: Tensor, given: Sequence[Tensor], slope: float, limit: float | None) -> Gradients:
    arrays = [as_array(each) for each in given]
    results = [blank_like(each) for each in arrays]
    (gate, up), targets = _parts(arrays, limit), _parts(results, limit)
    gates, factors = _limited(gate, up, limit)
    shares = vg.sigmoid(scaled := gates if slope == 1 else gates * slope)
    common = shares * as_array(dy)
    d_gate, d_up = common * factors * (1 + scaled * (1 - shares)), common * gates
    if limit is not None:
        d_gate, d_up = vg.where(defer(gate) <= limit, d_gate, 0), vg.where(abs(defer(up)) <= limit, d_up, 0)
    for values, target in zip((d_gate, d_up), targets, strict=True):
        values.astype(target.dtype).call(target).run()
    return tuple(map(as_tensor, results))


swiglu = FusedOperator(
    "swiglu(Tensor x, Tensor? up, float slope, float? limit) -> Tensor",
    _forward,
    lambda x, up, *_: x.new_empty((*x.shape[:-1], x.shape[-1] // (2 if up is None else 1))),
)
swiglu.set_backward(_save, _gradients)
