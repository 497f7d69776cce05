"""The short convolution and the gated delta rule, in the place of the functions that transformers marks for them.

In a recorded step they work on the store. In a model's own way they work on its tensors, unless those need gradients.
"""

from typing import cast

from torch import Tensor
from torch.nn import Conv1d, Module

from vkgemm.torch._device.errors import require
from vkgemm.torch._device.tensors import require_computable
from vkgemm.torch._dispatch.dispatch_cache import can_bypass_autograd
from vkgemm.torch._eager.composites import WATCHED
from vkgemm.torch._eager.layers import MARKED
from vkgemm.torch._fused.delta_rule import gated_delta_rule
from vkgemm.transformers._state.recorded_states import PendingState, RecordedStates

_PACKING = ("cu_seqlens", "cu_seq_lens_q", "seq_idx")


def register_recurrent_ways() -> None:
    MARKED["causal_conv1d_forward"] = _convolve
    MARKED["chunk_gated_delta_rule"] = MARKED["fused_recurrent_gated_delta_rule"] = _delta_rule


def _require_unpacked(options: dict[str, object]) -> None:
    require(all(options.get(name) is None for name in _PACKING), "its sequences are packed into one row")


def _convolve(
    _: Module,
    conv1d: Conv1d,
    hidden_states: Tensor,
    cache: object,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **others: object,
) -> Tensor:
    """The states are `[b, channels, tokens]`."""
    require(isinstance(cache, RecordedStates) and not state_idx, "its cache is its own")
    require(activation in (None, "silu", "swish") and others.get("dilation", 1) == 1, "its convolution is unusual")
    _require_unpacked(others)
    weight = conv1d.weight.squeeze(1)
    y = cast(RecordedStates, cache).convolve(layer_idx, hidden_states.mT, weight, conv1d.bias, activation and "silu")
    return y.mT


def _delta_rule(
    _: Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | PendingState | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **others: object,
) -> tuple[Tensor, Tensor | PendingState | None]:
    """q, k and v are `[b, tokens, heads, d]`, and g and beta `[b, tokens, heads]`."""
    _require_unpacked(others)
    require_computable(q, k, v, g, beta)
    require(q.shape[1] and g.shape == beta.shape == v.shape[:3], "its decay is not one number for each head")
    if isinstance(initial_state, PendingState):
        return initial_state.apply_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel), initial_state
    require(can_bypass_autograd((q, k, v, g, beta, initial_state)), WATCHED)
    y, state = gated_delta_rule(q, k, v, g, beta, initial_state, use_qk_l2norm_in_kernel)
    return y, state if output_final_state else None
