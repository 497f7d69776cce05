"""Our attention and experts, as implementations that transformers' models can choose."""

from transformers import PreTrainedModel

from vkgemm.transformers._compat.layers import register_implementation
from vkgemm.transformers._layers.attention import attention, mask
from vkgemm.transformers._layers.experts import run_experts

NAME = "vkgemm"


def implementations_for(model: PreTrainedModel) -> dict[str, str]:
    """A model that does not use the interface keeps its own attention, whose operators reach ours all the same."""
    return {"experts_implementation": NAME} | ({"attn_implementation": NAME} if model.is_backend_compatible() else {})


register_implementation(NAME, attention, mask, run_experts)
