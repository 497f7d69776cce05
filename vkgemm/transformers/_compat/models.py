"""What a model and its cache keep to themselves."""

from types import FunctionType

from transformers import DynamicLayer, PreTrainedConfig
from transformers.cache_utils import DynamicSlidingWindowLayer
from transformers.utils.generic import ModelOutput

__all__ = ["KV_LAYERS", "ModelOutput", "implementations_of", "is_output_hook"]

# The layers of a `DynamicCache` that hold keys and values, and nothing else.
KV_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)


def implementations_of(config: PreTrainedConfig) -> set[str | None]:
    """The names under which a model looks up its attention and its experts."""
    return {config._attn_implementation, config._experts_implementation}


def is_output_hook(hook: object) -> bool:
    """Whether a hook is one that `output_hidden_states` leaves behind. It does nothing in a call that does not ask."""
    return isinstance(hook, FunctionType) and hook.__globals__["__name__"] == "transformers.utils.output_capturing"
