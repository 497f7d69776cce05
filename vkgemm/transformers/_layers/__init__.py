"""Our attention, experts and recurrent layers, where transformers lets a model choose its own."""

from transformers import PreTrainedModel

from vkgemm.transformers._compat.layers import register_implementation
from vkgemm.transformers._compat.models import can_choose_attention
from vkgemm.transformers._layers.attention import attention, mask
from vkgemm.transformers._layers.experts import run_experts
from vkgemm.transformers._layers.recurrent import register_recurrent_ways

NAME = "vkgemm"


def implementations_for(model: PreTrainedModel) -> dict[str, str]:
    """A model that does not use the interface keeps its own attention, whose operators reach ours all the same."""
    return {"experts_implementation": NAME} | ({"attn_implementation": NAME} if can_choose_attention(model) else {})


register_implementation(NAME, attention, mask, run_experts)
register_recurrent_ways()
