"""`vkgemm::gated_delta_rule`: the outputs `[b, tokens, heads, dv]`, and a new state `[b, heads, dk, dv]`."""

import torch
from torch import Tensor

import vkgemm as vg
from vkgemm.torch._device.tensors import as_array, as_tensor
from vkgemm.torch._fused.operator import FusedOperator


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


gated_delta_rule = FusedOperator(
    "gated_delta_rule(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? state, bool normalize_qk)"
    " -> (Tensor, Tensor)",
    _delta_rule,
    lambda q, k, v, *_: (v.new_empty(v.shape), _new_state(k, v)),
)
