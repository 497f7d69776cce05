"""`vkgemm::experts`: `moe_linear` on dense weights `[experts, n, k]`, or on the handle of quantized ones."""

from torch import Tensor

import vkgemm as vg
from vkgemm.torch._device.handles import is_handle, weights_of
from vkgemm.torch._device.tensors import as_array, as_tensor, optional_array
from vkgemm.torch._fused.operator import FusedOperator


def _experts(x: Tensor, weights: Tensor, ids: Tensor, shares: Tensor | None, columns: int) -> Tensor:
    """ids and shares are `[tokens, chosen]`. The result is `[tokens, chosen, n]`, or with shares their weighed sum."""
    experts = weights_of(weights) if is_handle(weights) else as_array(weights)
    return as_tensor(vg.moe_linear(as_array(x), experts, as_array(ids), weights=optional_array(shares)))


experts = FusedOperator(
    "experts(Tensor x, Tensor weights, Tensor ids, Tensor? shares, SymInt columns) -> Tensor",
    _experts,
    lambda x, weights, ids, shares, columns: x.new_empty((*ids.shape[: 2 if shares is None else 1], columns)),
)
