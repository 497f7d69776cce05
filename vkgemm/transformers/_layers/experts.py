"""A layer's experts, as two products that route their own tokens."""

import torch
from torch import Tensor

from vkgemm._backend import SplitArray, column_order
from vkgemm.torch._compat import allows_fused_attention
from vkgemm.torch._device.handles import weights_of
from vkgemm.torch._device.tensors import is_ours
from vkgemm.torch._dispatch.dispatch_cache import is_unwatched
from vkgemm.torch._eager.layers import is_silu
from vkgemm.torch._eager.spellings import spelling_of
from vkgemm.torch._fused.experts import experts
from vkgemm.torch._fused.swiglu import swiglu
from vkgemm.torch._quantization.quantize import EXPERT_MATRICES
from vkgemm.torch._quantization.tensor import QuantizedTensor
from vkgemm.transformers._compat.layers import GATE, Experts, gated, one_expert_at_a_time


def run_experts(module: Experts, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
    """x is `[tokens, width]`, and ids and shares are `[tokens, chosen]`."""
    if module.has_post_expert_norm or not can_route(module, x):
        return one_expert_at_a_time(module, x, ids, shares)
    ids = ids.int()
    hidden = _routed(module, "gate_up_proj" if module.has_gate else "up_proj", x, ids, None)
    hidden = _gated(module, hidden) if module.has_gate else module.act_fn(hidden)
    return _routed(module, "down_proj", hidden, ids, shares)


def _gated(module: Experts, x: Tensor) -> Tensor:
    is_plain = is_unwatched([x]) and x.numel() and GATE not in vars(module)
    spelling = spelling_of(type(module), GATE) if is_plain else None
    if spelling == "gate_of_halves" and is_silu(module.act_fn):
        return swiglu(x, None, 1.0, None)
    if spelling == "limited_gate" and all(
        isinstance(vars(module).get(name), int | float) for name in ("alpha", "limit")
    ):
        return swiglu(x, None, float(vars(module)["alpha"]), float(vars(module)["limit"]))
    return gated(module, x)


def can_route(module: Experts, x: Tensor) -> bool:
    """Whoever turns off fused attention for a second derivative needs the steps here too."""
    if torch.compiler.is_compiling() or not is_ours(x):
        return False
    weights = (getattr(module, name, None) for name in EXPERT_MATRICES)
    return not torch.is_grad_enabled() or (
        is_unwatched([x])
        and allows_fused_attention()
        and all(_has_backward(each) for each in weights if each is not None)
    )


def _has_backward(weights: Tensor) -> bool:
    """The backward pass multiplies by their transpose, and gives them no gradient of their own."""
    if not isinstance(weights, QuantizedTensor):
        return not weights.requires_grad
    stored = weights_of(weights.handle)
    return not (weights.requires_grad or isinstance(stored, SplitArray) or column_order(stored) is not None)


def _routed(module: Experts, name: str, x: Tensor, ids: Tensor, shares: Tensor | None) -> Tensor:
    weights: Tensor = getattr(module, name)
    weights = weights.mT if module.is_transposed else weights
    columns = weights.shape[1]
    if isinstance(weights, QuantizedTensor):
        weights = weights.decoded() if weights.is_transposed else weights.handle
    return experts(
        x, weights, getattr(module, f"{name}_bias") if module.has_bias else None, ids, shares, columns, x.dtype
    )
