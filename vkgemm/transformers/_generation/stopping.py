"""Where an answer ends."""

from transformers import GenerationConfig, PreTrainedTokenizerBase


def end_tokens(generation: GenerationConfig, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The ids that end an answer. A checkpoint may name them in its generation config, its tokenizer, or both."""
    ends = generation.eos_token_id
    return sorted({*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None})
