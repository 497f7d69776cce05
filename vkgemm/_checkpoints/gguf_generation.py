"""What a GGUF file says of generation: the tokens that end an answer, and how to sample."""

import math
from collections.abc import Mapping

from vkgemm._checkpoints.gguf_keys import Settings
from vkgemm._core.warn import warn
from vkgemm._weights.gguf.messages import quote

# Many files name only one of the tokens that end a turn.
END_TOKENS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|return|>"),
    *("<|call|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<EOT>"),
)
# These are plain text in some vocabularies, as </s> is in Qwen's, so they end a turn only as control tokens.
_CONTROL_END_TOKENS = {
    *("</s>", "<|eot|>", "<|flush|>", "<|calls|>", "_<EOT>", "[EOT]", "[EOS]", "<end_of_utterance>", "[e~["),
    *("<\uff5cend\u2581of\u2581sentence\uff5c>", "<|ifm|im_end|>"),
    # Code models write these where a file ends.
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|file_sep|>"),
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
}
_CONTROL = 3  # the type of such a token
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
SENTENCEPIECE_IDS = {"unk": 0, "bos": 1, "eos": 2}  # where the file states none

_SAMPLING = "general.sampling."
_SAMPLER_DEFAULTS = {"temp": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}  # llama.cpp's


def stop_ids(metadata: Mapping[str, object]) -> list[int]:
    """The tokens that end an answer, EOS first."""
    tokens, types = _list(metadata, "tokens"), _list(metadata, "token_type")
    controls = (token for token, type in zip(tokens, types, strict=False) if type == _CONTROL)
    found = set(END_TOKENS).intersection(tokens) | _CONTROL_END_TOKENS.intersection(controls)
    if found & {"<|return|>", "<|flush|>"}:  # gpt-oss and Solar, whose <|end|> comes between reasoning and answer
        found.discard("<|end|>")
    stated = [metadata.get(f"tokenizer.ggml.{role}_token_id") for role in _END_ROLES]
    if stated[0] is None and metadata.get("tokenizer.ggml.model") == "llama":
        stated[0] = SENTENCEPIECE_IDS["eos"]
    return _token_ids([*stated, *sorted(map(tokens.index, found))], len(tokens))


def generation_settings(metadata: Mapping[str, object]) -> Settings:
    """The fields of transformers' `GenerationConfig` that the file sets. With no sampler's key, it stays greedy."""
    stated = {key.removeprefix(_SAMPLING): value for key, value in metadata.items() if key.startswith(_SAMPLING)}

    def number(key: str, default: float) -> float:
        value = stated.get(key, default)
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise ValueError(f"the GGUF file's {_SAMPLING}{key} must be a number, not {quote(value)}")
        return round(float(value), 6)  # the file has float32, in which 0.6 is 0.60000002

    settings: Settings = {}
    if stated.keys() & _SAMPLER_DEFAULTS.keys():
        temperature, top_k, top_p, min_p = (number(*each) for each in _SAMPLER_DEFAULTS.items())
        settings["do_sample"] = temperature > 0
        if temperature > 0:
            settings |= {"temperature": temperature, "top_k": max(int(top_k), 0)}
            settings |= {"top_p": min(max(top_p, 0.0), 1.0), "min_p": min(max(min_p, 0.0), 1.0)}
    penalty, reach = number("penalty_repeat", 1), number("penalty_last_n", -1)  # -1 is the whole sequence
    if is_penalized := penalty > 0 and penalty != 1 and reach != 0:
        settings["repetition_penalty"] = penalty
    if suppressed := _token_ids(_list(metadata, "suppress_tokens"), len(_list(metadata, "tokens"))):
        settings["suppress_tokens"] = suppressed
    # These are only advice, so a model that gives it still loads.
    unmet = [key for key in ("mirostat", "xtc_probability", "sequence") if stated.get(key)]
    if unmet := unmet + ["penalty_last_n"] * (is_penalized and reach > 0):
        warn(f"the GGUF file's {', '.join(_SAMPLING + key for key in unmet)} cannot be applied")
    return settings


def _list(metadata: Mapping[str, object], key: str) -> list[object]:
    value = metadata.get(f"tokenizer.ggml.{key}")
    return value if isinstance(value, list) else []


def _token_ids(values: list[object], tokens: int) -> list[int]:
    """Those values that are tokens' ids, each once. A file with no vocabulary has `tokens` = 0, and takes any."""
    return list(dict.fromkeys(id for id in values if isinstance(id, int) and 0 <= id < (tokens or math.inf)))
