"""A layer's experts, as two products that route their own tokens."""

import torch
from torch import Tensor

from vkgemm.torch._device.tensors import is_ours
from vkgemm.torch._fused.experts import experts
from vkgemm.torch._quantization.tensor import QuantizedTensor
from vkgemm.transformers._compat.layers import Experts, gated, one_expert_at_a_time


def run_experts(module: Experts, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
    """x is `[tokens, width]`, and ids and shares are `[tokens, chosen]`."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or module.has_post_expert_norm or not is_ours(x):
        return one_expert_at_a_time(module, x, ids, shares)
    ids = ids.int()
    hidden = _routed(module, "gate_up_proj" if module.has_gate else "up_proj", x, ids, None)
    hidden = gated(module, hidden) if module.has_gate else module.act_fn(hidden)
    return _routed(module, "down_proj", hidden, ids, shares)


def _routed(module: Experts, name: str, x: Tensor, ids: Tensor, shares: Tensor | None) -> Tensor:
    weights: Tensor = getattr(module, name)
    weights = weights.mT if module.is_transposed else weights
    columns = weights.shape[1]
    if isinstance(weights, QuantizedTensor):
        weights = weights.decoded() if weights.is_transposed else weights.handle
    return experts(
        x, weights, getattr(module, f"{name}_bias") if module.has_bias else None, ids, shares, columns, x.dtype
    )
