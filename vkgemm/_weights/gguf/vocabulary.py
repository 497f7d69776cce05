"""The vocabulary in a GGUF file as a transformers tokenizer that gives llama.cpp's ids. It needs no torch.

transformers' own conversion cuts text in GPT-2's way wherever it does not know the file's, and says nothing.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from transformers import TokenizersBackend
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS as KNOWN
from transformers.tokenization_utils_base import generate_merges

from vkgemm._weights.gguf.messages import quote

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_BLOOM = r" ?[^(\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_CJK = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_MARKS = r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_DEEPSEEK_WORDS = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# A file only names the way that text is cut before BPE. These patterns cut it, in turn.
SPLITS = {name: [pattern] for name, pattern in KNOWN.items()} | {
    name: patterns
    for names, patterns in {
        "gpt-2 phi-2 mpt olmo jais trillion exaone4 gigachat mellum granite-docling": [_GPT2],
        "smollm starcoder refact command-r codeshell exaone minerva-7b": [r"\p{N}", _GPT2],
        "stablelm2 hunyuan solar-open grok-2": [KNOWN["qwen2"]],
        "glm4 chatglm-bpe": [KNOWN["llama3"]],
        "pixtral": [KNOWN["tekken"]],
        "bloom poro-chat gpt3-finnish": [_BLOOM],
        "viking": [_BLOOM, r"\p{N}"],
        "falcon": [r"[\p{P}$+<=>^~|`]+", _GPT2, r"[0-9]{3}"],
        "deepseek-coder": [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}"],
        "deepseek-llm": [r"[\r\n]", r"\s?[\p{Lu}\p{Ll}\p{Lt}]+", _DEEPSEEK_MARKS, r"\s+\z", _CJK, r"\p{N}+"],
        "deepseek-v3 hunyuan-dense": [r"\p{N}{1,3}", r"[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK_WORDS],
    }.items()
    for name in names.split()
}
# These begin a text with BOS unless the file says otherwise, and take a word that is a token whole, with no merging.
_LIKE_LLAMA_3 = (
    *("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0", "lfm2", "jina-v5-nano"),
    *("tekken", "pixtral"),
)
# Many files name only one of the tokens that end a turn.
END_TOKENS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|return|>"),
    *("<|call|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<EOT>"),
)
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SENTENCEPIECE_IDS = {"unk": 0, "bos": 1, "eos": 2}  # where the file states none


def build_tokenizer(metadata: Mapping[str, Any], remedy: str) -> Any:
    """`remedy` ends the message for a vocabulary that cannot be rebuilt."""
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    model, pre = keys.get("model", "none"), keys.get("pre", "default")
    if model in ("none", "no_vocab"):
        raise ValueError(f"the GGUF file holds no tokenizer; {remedy}")
    if model not in ("gpt2", "llama", "gemma4"):
        raise ValueError(f"the GGUF file's tokenizer is of the unsupported kind {quote(model)}; {remedy}")
    if model == "gpt2" and pre == "default":
        raise ValueError(f"the GGUF file does not say which pre-tokenizer its vocabulary needs; {remedy}")
    if model == "gpt2" and str(pre) not in SPLITS:
        raise ValueError(f"the GGUF file's pre-tokenizer {quote(pre)} is not supported; {remedy}")
    try:
        return _build(keys, model, pre)
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise ValueError(f"the GGUF file's vocabulary is damaged ({quote(error)}); {remedy}") from None


def _build(keys: Mapping[str, Any], model: str, pre: str) -> Any:
    tokens = keys["tokens"]
    # It starts empty, because transformers would take seconds to copy what it is given.
    tokenizer = TokenizersBackend(
        tokenizer_object=Tokenizer(BPE()), chat_template=keys.get("tokenizer.chat_template"), padding_side="left"
    )
    backend = tokenizer.backend_tokenizer
    ids = {token: id for id, token in enumerate(tokens)}
    if model == "llama":
        merges = generate_merges(ids, dict(zip(tokens, keys.get("scores", [0] * len(tokens)), strict=True)))
    else:
        merges = [(merge[: (space := merge.index(" ", 1))], merge[space + 1 :]) for merge in keys["merges"]]
    if model == "gpt2":
        backend.model = BPE(ids, merges, ignore_merges=pre in _LIKE_LLAMA_3 or pre == "glm4")
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITS[pre]]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()
    else:
        backend.model = BPE(ids, merges, byte_fallback=True)
        prefix = int(keys.get("add_space_prefix", model == "llama"))
        backend.normalizer = normalizers.Sequence([*[normalizers.Prepend(" ")] * prefix, normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", prefix)]
        backend.decoder = decoders.Sequence(steps)
    backend.add_tokens(_whole_tokens(tokens, keys))
    for role, key in _ROLES.items():
        id = keys.get(f"{key}_token_id", _SENTENCEPIECE_IDS.get(role, -1) if model == "llama" else -1)
        if 0 <= id < len(tokens):
            setattr(tokenizer, f"{role}_token", tokens[id])
    tokenizer.add_bos_token = model == "gemma4" or keys.get("add_bos_token", model == "llama" or pre in _LIKE_LLAMA_3)
    tokenizer.add_eos_token = keys.get("add_eos_token", False)
    return tokenizer


def _whole_tokens(tokens: Sequence[str], keys: Mapping[str, Any]) -> list[AddedToken]:
    """Those that are found in the text before it is cut."""
    kinds = {int(TokenType.CONTROL): True, int(TokenType.UNKNOWN): True, int(TokenType.USER_DEFINED): False}
    special = {
        token: kinds[kind] for token, kind in zip(tokens, keys.get("token_type", ()), strict=False) if kind in kinds
    }
    special |= dict.fromkeys(sorted(set(END_TOKENS).intersection(tokens)), True)
    # Phi-3's swallow the spaces that follow them, which the file does not record.
    is_phi_3 = "phi3" in keys.get("general.name", "").lower().replace("-", "")
    return [
        AddedToken(
            token, special=flag, normalized=False, rstrip=is_phi_3 and token not in ("<unk>", "<s>", "<|endoftext|>")
        )
        for token, flag in special.items()
    ]


def stop_ids(metadata: Mapping[str, Any]) -> list[int]:
    """The tokens that end an answer, EOS first."""
    tokens = metadata.get("tokenizer.ggml.tokens", [])
    found = set(END_TOKENS).intersection(tokens)
    if "<|return|>" in found:  # gpt-oss, whose <|end|> comes between its reasoning and its answer
        found.discard("<|end|>")
    stated = [metadata.get(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot", "eom")]
    if stated[0] is None and metadata.get("tokenizer.ggml.model") == "llama":
        stated[0] = _SENTENCEPIECE_IDS["eos"]
    return list(dict.fromkeys(id for id in (*stated, *sorted(map(tokens.index, found))) if id is not None))
