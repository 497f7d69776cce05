"""The parts of transformers' attention, masks and experts that an implementation of ours builds on."""

from collections.abc import Callable, Mapping
from typing import Protocol, cast

from torch import Tensor
from torch.nn import Linear, Module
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
    "GATE",
    "Experts",
    "LatentAttention",
    "Mamba2Mixer",
    "MambaMixer",
    "causal_mask_function",
    "gated",
    "is_latent_attention",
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


class LatentAttention(Protocol):
    """Its cache holds the compressed keys as keys, and the part that has rope as values."""

    layer_idx: int
    qk_nope_head_dim: int
    v_head_dim: int
    kv_b_proj: Linear

    def expand_kv(self, latent: Tensor, turned: Tensor, /) -> tuple[Tensor, Tensor]: ...


def is_latent_attention(module: Module) -> bool:
    """Whether it expands its cache just as transformers' first such layer does, which the others copy."""
    code = getattr(getattr(type(module), "expand_kv", None), "__code__", None)
    if code is None or "expand_kv" in vars(module):
        return False
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention

    usual = DeepseekV3Attention.expand_kv.__code__
    return (code.co_code, code.co_names, code.co_consts[1:]) == (usual.co_code, usual.co_names, usual.co_consts[1:])


GATE = "_apply_gate"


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
