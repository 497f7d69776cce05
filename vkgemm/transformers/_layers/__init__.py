"""Our attention, experts and recurrent layers, where transformers lets a model choose its own."""

from transformers import PreTrainedModel

from vkgemm.transformers._compat.layers import register_implementation
from vkgemm.transformers._compat.models import can_choose_attention
from vkgemm.transformers._layers.attention import attention, mask
from vkgemm.transformers._layers.experts import run_experts
from vkgemm.transformers._layers.recurrent import register_recurrent_ways
from vkgemm.transformers._state.cache import adopt, new_cache

NAME = "vkgemm"


def implementations_for(model: PreTrainedModel) -> dict[str, str]:
    """Only a model whose cache we can keep gains by our attention. The operators of any other reach our kernels too.

    Sparse attention is safer so: under a name that it does not know, it may add to the mask or pass indices instead.
    """
    is_ours = can_choose_attention(model) and adopt(new_cache(model))
    return {"experts_implementation": NAME} | ({"attn_implementation": NAME} if is_ours else {})


register_implementation(NAME, attention, mask, run_experts)
register_recurrent_ways()
