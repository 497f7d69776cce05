"""The short convolution, the gated delta rule and Mamba's scans, in the place of the functions that transformers marks.

In a recorded step they work on the store. In a model's own way the delta rule works on its tensors, and so
does the convolution where there is no cache.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn import Conv1d, Module

from vkgemm._backend import LONGEST_LINE
from vkgemm.torch._compat import allows_fused_attention
from vkgemm.torch._device.errors import require
from vkgemm.torch._device.tensors import require_computable
from vkgemm.torch._dispatch.dispatch_cache import can_bypass_autograd, is_unwatched
from vkgemm.torch._eager.composites import WATCHED
from vkgemm.torch._eager.layers import MARKED
from vkgemm.torch._fused.causal_conv import causal_conv
from vkgemm.torch._fused.delta_rule import gated_delta_rule
from vkgemm.transformers._compat.layers import Mamba2Mixer, MambaMixer
from vkgemm.transformers._state.recorded_states import (
    PendingState,
    RecordedStates,
    convolution_step,
    delta_rule_step,
    scan_step,
)

_PACKING = ("cu_seqlens", "cu_seq_lens_q", "seq_idx")


def register_recurrent_ways() -> None:
    MARKED["causal_conv1d_forward"] = _convolve
    MARKED["chunk_gated_delta_rule"] = MARKED["fused_recurrent_gated_delta_rule"] = _delta_rule
    MARKED["mamba_scan_forward"], MARKED["mamba2_scan_forward"] = _mamba_scan, _mamba_2_scan


def _require_unpacked(options: dict[str, object]) -> None:
    require(all(options.get(name) is None for name in _PACKING), "its sequences are packed into one row")


def _may_fuse(operands: Sequence[object]) -> bool:
    """Whoever turns off fused attention for a second derivative needs the steps here too."""
    return can_bypass_autograd(operands) or (is_unwatched(operands) and allows_fused_attention())


def _recorded(cache: object) -> RecordedStates:
    require(isinstance(cache, RecordedStates), "its cache is its own")
    return cast(RecordedStates, cache)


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
    require(not state_idx, "a layer has several convolutions")
    require(activation in (None, "silu", "swish") and others.get("dilation", 1) == 1, "its convolution is unusual")
    _require_unpacked(others)
    weight = conv1d.weight.squeeze(1)
    if cache is None:
        require(activation and _may_fuse([hidden_states]) and can_bypass_autograd((weight, conv1d.bias)), WATCHED)
        require_computable(hidden_states, weight, conv1d.bias)
        return causal_conv(hidden_states.mT, weight, conv1d.bias).mT
    states = _recorded(cache)
    states.served.add(layer_idx)
    return convolution_step(states.store, layer_idx, hidden_states.mT, weight, conv1d.bias, activation and "silu").mT


def _mamba_scan(
    _: Module,
    mixer: MambaMixer,
    x: Tensor,
    dt: Tensor,
    b: Tensor,
    c: Tensor,
    gate: Tensor,
    cache: object,
    **others: object,
) -> Tensor:
    """x, dt, the gate and the result are `[b, channels, tokens]`, and b and c `[b, tokens, n]`."""
    store = _recorded(cache).store
    _require_unpacked(others)
    a, d, dt_bias = -mixer.A_log.float().exp(), mixer.D, mixer.dt_proj.bias
    y = scan_step(store, mixer.layer_idx, x.mT, dt.mT, a, b, c, d, dt_bias, b.shape[2], None)
    return (y * torch.nn.functional.silu(gate.mT)).mT


def _mamba_2_scan(
    _: Module, mixer: Mamba2Mixer, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, cache: object, **others: object
) -> Tensor:
    """All are `[b, tokens, channels]`."""
    store = _recorded(cache).store
    _require_unpacked(others)
    limit = tuple(mixer.time_step_limit) if x.shape[1] > 1 else None  # transformers limits no single token
    a = -mixer.A_log.float().exp()
    return scan_step(store, mixer.layer_idx, x, dt, a, b, c, mixer.D, mixer.dt_bias, mixer.ssm_state_size, limit)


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
    require(g.shape == beta.shape == v.shape[:3], "its decay is not one number for each head")
    if isinstance(initial_state, PendingState):
        y = delta_rule_step(initial_state.store, initial_state.layer, q, k, v, g, beta, use_qk_l2norm_in_kernel)
        return y, initial_state
    operands = q, k, v, g, beta, initial_state
    require(_may_fuse(operands), WATCHED)
    require(can_bypass_autograd(operands) or v.shape[3] <= LONGEST_LINE, "its heads are too wide for the backward pass")
    y, state = gated_delta_rule(q, k, v, g, beta, initial_state, use_qk_l2norm_in_kernel)
    return y, state if output_final_state else None
