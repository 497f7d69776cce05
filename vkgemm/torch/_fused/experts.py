"""`vkgemm::route`, which picks each token's experts, and `vkgemm::experts`, their products."""

import numpy as np
import torch
from torch import Tensor

import vkgemm as vg
from vkgemm.torch._device.handles import is_handle, weights_of
from vkgemm.torch._device.tensors import as_array, as_tensor, optional_array
from vkgemm.torch._fused.operator import FusedOperator

MOST_CHOSEN = 256  # of `topk_softmax`


def _route(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The softmax over each row's largest logits in float32, and their places in int32."""
    shares, ids = vg.topk_softmax(as_array(logits), count)
    return as_tensor(shares), as_tensor(ids)


def _experts(
    x: Tensor, weights: Tensor, bias: Tensor | None, ids: Tensor, shares: Tensor | None, columns: int
) -> Tensor:
    """The result is `[tokens, chosen, n]`, or with shares the weighed sum `[tokens, n]`.

    The weights are `[experts, n, k]` or a handle, and the bias `[experts, n]`. ids and shares are `[tokens, chosen]`.
    """
    experts = weights_of(weights) if is_handle(weights) else as_array(weights)
    y = vg.moe_linear(as_array(x), experts, as_array(ids), weights=optional_array(shares))
    if bias is not None:
        biases = as_array(bias)[as_array(ids)]  # an id out of range gives zeros here too
        if shares is not None:
            biases = (biases.astype(np.float32) if bias.itemsize < 4 else biases) * as_array(shares)[..., None]
        y += biases if shares is None else biases.sum(1)
    return as_tensor(y)


route = FusedOperator(
    "route(Tensor logits, int count) -> (Tensor, Tensor)",
    _route,
    lambda logits, count: tuple(
        logits.new_empty((*logits.shape[:-1], count), dtype=each) for each in (torch.float32, torch.int32)
    ),
)
experts = FusedOperator(
    "experts(Tensor x, Tensor weights, Tensor? bias, Tensor ids, Tensor? shares, SymInt columns) -> Tensor",
    _experts,
    lambda x, weights, bias, ids, shares, columns: x.new_empty((*ids.shape[: 2 if shares is None else 1], columns)),
)
