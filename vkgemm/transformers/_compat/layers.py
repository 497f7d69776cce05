"""The parts of transformers' attention, masks and experts that an implementation of ours builds on."""

from collections.abc import Callable, Mapping
from typing import Protocol, cast

from torch import Tensor
from torch.nn import Linear
from transformers import AttentionInterface, AttentionMaskInterface, Cache, PreTrainedConfig
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.masking_utils import (
    ALL_MASK_ATTENTION_FUNCTIONS,
    causal_mask_function,
    create_causal_mask,
    create_masks_for_generate,
    sdpa_mask,
)
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

__all__ = [
    "Experts",
    "Mamba2Mixer",
    "MambaMixer",
    "causal_mask_function",
    "gated",
    "masks_by_layer_type",
    "one_expert_at_a_time",
    "register_implementation",
    "registered_functions",
    "repeat_kv",
    "usual_attention",
    "usual_mask",
]

usual_attention: Callable[..., tuple[Tensor, None]] = sdpa_attention_forward
usual_mask: Callable[..., Tensor | None] = sdpa_mask


class Experts(Protocol):
    """What `use_experts_implementation` gives a layer's experts, beside their weights and biases."""

    has_gate: bool
    has_bias: bool
    has_post_expert_norm: bool
    is_transposed: bool
    act_fn: Callable[[Tensor], Tensor]

    def _apply_gate(self, gates_and_values: Tensor, /) -> Tensor: ...


class MambaMixer(Protocol):
    """What `mamba_scan_forward` reads of its layer."""

    layer_idx: int
    A_log: Tensor
    D: Tensor
    dt_proj: Linear


class Mamba2Mixer(Protocol):
    """What `mamba2_scan_forward` reads of its layer."""

    layer_idx: int
    ssm_state_size: int
    time_step_limit: tuple[float, float]
    A_log: Tensor
    D: Tensor
    dt_bias: Tensor


def gated(experts: Experts, gates_and_values: Tensor) -> Tensor:
    return experts._apply_gate(gates_and_values)


def one_expert_at_a_time(experts: Experts, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
    """The `forward` that the experts' class has when no implementation is chosen."""
    return cast(Tensor, getattr(type(experts), "forward").__wrapped__(experts, x, ids, shares))  # noqa: B009


def masks_by_layer_type(config: PreTrainedConfig, cache: Cache, is_token: Tensor) -> dict[str, object]:
    """A hybrid's masks, ready made. From `is_token` `[b, tokens]` it would make them itself, but read that on the host.

    With no padding, the recurrent layers are those that get no mask.
    """
    create: Callable[..., dict[str, object] | None] = create_masks_for_generate
    masks = create(config, is_token[..., None], None, cache)
    if masks is None:  # it knows no mask for a layer that is only a feed-forward
        causal: Callable[..., object] = create_causal_mask
        masks = {"full_attention": causal(config, is_token[..., None], None, cache), "linear_attention": None}
    return {kind: is_token if mask is None else mask for kind, mask in masks.items()}


def register_implementation(
    name: str, attention: Callable[..., object], mask: Callable[..., object], experts: Callable[..., object]
) -> None:
    AttentionInterface.register(name, attention)
    AttentionMaskInterface.register(name, mask)
    ExpertsInterface.register(name, experts)


def registered_functions() -> list[Mapping[str, object]]:
    """The tables in which a model looks up its implementations, at each call."""
    interfaces = (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS, ALL_EXPERTS_FUNCTIONS)
    return [table for each in interfaces for table in (each._global_mapping, each._local_mapping)]
