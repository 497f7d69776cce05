"""`vkgemm::route`, which picks each token's experts, and `vkgemm::experts`, their products."""

from typing import cast

import torch
from torch import Tensor

import vkgemm as vg
from vkgemm.torch._device.handles import accumulate_of, is_handle, weights_of
from vkgemm.torch._device.tensors import DTYPES, as_array, as_tensor, optional_array
from vkgemm.torch._dispatch.dispatch_cache import can_bypass_autograd, run_cached
from vkgemm.torch._fused.operator import Context, FusedOperator, Gradients, refuse_second_derivative
from vkgemm.torch._ops.accumulate import summed_rows

_scaled = vg.fuse(lambda x, factors: (x.astype(vg.float32) * factors).astype(x.dtype))


def _route(
    logits: Tensor,
    count: int,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    group_top: int = 2,
    normalize: bool = True,
    eps: float = 0.0,
    scale: float = 1.0,
    expert_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`vg.moe_route`: weights in float32, and ids in int32."""
    shares, ids = vg.moe_route(
        as_array(logits),
        count,
        scoring=scoring,
        bias=optional_array(bias),
        groups=groups,
        top_groups=top_groups,
        group_top=group_top,
        normalize=normalize,
        eps=eps,
        scale=scale,
        expert_scales=optional_array(expert_scales),
    )
    return as_tensor(shares), as_tensor(ids)


def _experts(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    ids: Tensor,
    shares: Tensor | None,
    columns: int,
    dtype: torch.dtype,
    gate: Tensor | None = None,
    gate_activation: str = "silu",
    norm: Tensor | None = None,
    eps: float = 0.0,
    residual: Tensor | None = None,
    top: int = 0,
) -> Tensor:
    """The result is `[tokens, chosen, n]`, or with shares the weighed sum `[tokens, n]`, or the residual's shape.

    The weights are `[experts, n, k]` or a handle, and the bias `[experts, n]`. ids and shares are `[tokens, chosen]`.
    With `top`, the ids are instead scores `[tokens, experts]`, as for `vg.moe_linear`.
    """
    y = vg.moe_linear(
        as_array(x),
        weights_of(weights) if is_handle(weights) else as_array(weights),
        as_array(ids),
        top=top or None,
        weights=optional_array(shares),
        bias=optional_array(bias),
        gate=optional_array(gate),
        gate_activation=gate_activation,
        norm=optional_array(norm),
        norm_eps=eps,
        residual=None if residual is None else as_array(residual).reshape(len(ids), columns),
        out_dtype=DTYPES[dtype],
        accumulate=accumulate_of(weights),
    )
    return as_tensor(y if residual is None else y.reshape(residual.shape))


def _save_experts(
    context: Context,
    _: Tensor,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    ids: Tensor,
    shares: Tensor | None,
    *steps: object,
) -> None:
    if context.needs_input_grad[1] or any(isinstance(each, Tensor) for each in steps) or any(steps[7:]):
        raise NotImplementedError("vkgemm::experts has gradients only for frozen weights, and with no further steps")
    context.save_for_backward(x, weights, bias, ids, shares)


def _experts_gradients(context: Context, dy: Tensor) -> Gradients:
    saved = context.saved_tensors  # which a checkpoint gives only once
    if not can_bypass_autograd((dy, *saved)):
        refuse_second_derivative("experts")
    return run_cached(_gradients_on_arrays, dy, *saved, context.needs_input_grad[2])


def _gradients_on_arrays(
    dy: Tensor, x: Tensor, weights: Tensor, bias: Tensor | None, ids: Tensor, shares: Tensor | None, wants_bias: bool
) -> Gradients:
    """With shares, x has a row for each pair. Without, it has one for each token."""
    back = (weights_of(weights) if is_handle(weights) else as_array(weights)).mT
    rows, inputs, chosen, d_shares = as_array(dy), as_array(x), as_array(ids), None
    if shares is None:
        dx = vg.moe_linear(
            rows, back, chosen, weights=vg.ones(chosen.shape, device=rows.device), out_dtype=inputs.dtype
        )
    else:
        # A share's gradient is dy . (w @ x + bias), and so (dy @ w) . x + dy . bias.
        unweighed, factors = vg.moe_linear(rows, back, chosen, out_dtype=inputs.dtype), as_array(shares)[..., None]
        totals = vg.vecdot(unweighed, inputs, dtype=vg.float32)
        if bias is not None:
            totals += vg.vecdot(as_array(bias)[chosen], rows[:, None], dtype=vg.float32)
        dx, d_shares = _scaled(unweighed, factors), as_tensor(vg.asarray(totals, factors.dtype))
        rows = _scaled(rows[:, None], factors) if wants_bias else rows
    d_bias = summed_rows(chosen.reshape(-1), rows.reshape(chosen.size, -1), len(back)) if wants_bias else None
    return as_tensor(dx), None, None if d_bias is None else as_tensor(d_bias), None, d_shares


def _fake_experts(
    x: Tensor,
    _: Tensor,
    __: object,
    ids: Tensor,
    shares: Tensor | None,
    columns: int,
    dtype: torch.dtype,
    *steps: object,
) -> Tensor:
    top = cast(int, steps[5] if len(steps) > 5 else 0) or ids.shape[1]
    shape = (ids.shape[0], top, columns) if shares is None else (ids.shape[0], columns)
    return x.new_empty(steps[4].shape if len(steps) > 4 and isinstance(steps[4], Tensor) else shape, dtype=dtype)


route = FusedOperator(
    'route(Tensor logits, int count, str scoring="softmax", Tensor? bias=None, int groups=1, int top_groups=1,'
    " int group_top=2, bool normalize=True, float eps=0., float scale=1., Tensor? expert_scales=None)"
    " -> (Tensor, Tensor)",
    _route,
    lambda logits, count, *_: tuple(
        logits.new_empty((*logits.shape[:-1], count), dtype=each) for each in (torch.float32, torch.int32)
    ),
)
experts = FusedOperator(
    "experts(Tensor x, Tensor weights, Tensor? bias, Tensor ids, Tensor? shares, SymInt columns, ScalarType dtype,"
    ' Tensor? gate=None, str gate_activation="silu", Tensor? norm=None, float eps=0., Tensor? residual=None,'
    " int top=0) -> Tensor",
    _experts,
    _fake_experts,
)
experts.set_backward(_save_experts, _experts_gradients)
