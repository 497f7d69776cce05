"""`vkgemm::gated_delta_rule`: the outputs `[b, tokens, heads, dv]`, and a new state `[b, heads, dk, dv]`."""

from collections.abc import Sequence

import torch
from torch import Tensor

import vkgemm as vg
from vkgemm._backend import DeltaOperands, gated_delta_rule_backward
from vkgemm.torch._device.tensors import as_array, as_tensor, optional_array
from vkgemm.torch._dispatch.dispatch_cache import can_bypass_autograd, run_cached
from vkgemm.torch._fused.operator import Context, FusedOperator, Gradients, refuse_second_derivative


def _new_state(k: Tensor, v: Tensor) -> Tensor:
    return v.new_zeros((len(v), v.shape[2], k.shape[3], v.shape[3]), dtype=torch.float32)


def _delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None, normalize_qk: bool
) -> tuple[Tensor, Tensor]:
    """With no state, it starts from zeros."""
    new = (
        _new_state(k, v) if state is None else state.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    )
    queries, keys, values, decays, rates = map(as_array, (q, k, v, g, beta))
    return as_tensor(
        vg.gated_delta_rule(queries, keys, values, decays, rates, as_array(new), normalize_qk=normalize_qk)
    ), new


def _save(context: Context, _: object, *args: Tensor) -> None:
    context.set_materialize_grads(False)
    context.save_for_backward(*args[:6])
    context.numbers = args[6:]


def _gradients(context: Context, dy: Tensor | None, d_state: Tensor | None) -> Gradients:
    saved = context.saved_tensors
    if not can_bypass_autograd((dy, d_state, *saved)):
        refuse_second_derivative("gated_delta_rule")
    dy = torch.zeros_like(saved[2]) if dy is None else dy
    return run_cached(_gradients_on_arrays, dy, d_state, saved[:5], saved[5], *context.numbers)


def _gradients_on_arrays(
    dy: Tensor, d_state: Tensor | None, by_token: Sequence[Tensor], state: Tensor | None, normalize_qk: bool
) -> Gradients:
    given = DeltaOperands(*map(as_array, (*by_token, _new_state(by_token[1], by_token[2]) if state is None else state)))
    *gradients, d_first = gated_delta_rule_backward(as_array(dy), optional_array(d_state), given, normalize_qk)
    return *map(as_tensor, gradients), None if state is None else as_tensor(d_first)


gated_delta_rule = FusedOperator(
    "gated_delta_rule(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? state, bool normalize_qk)"
    " -> (Tensor, Tensor)",
    _delta_rule,
    lambda q, k, v, *_: (v.new_empty(v.shape), _new_state(k, v)),
)
gated_delta_rule.set_backward(_save, _gradients)
