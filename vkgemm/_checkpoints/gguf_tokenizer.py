"""The vocabulary in a GGUF file as a transformers tokenizer that gives llama.cpp's ids.

transformers' own conversion cuts text in GPT-2's way wherever it does not know the file's, and says nothing.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE

from vkgemm._checkpoints.chat_templates import chat_templates
from vkgemm._checkpoints.errors import UnsupportedCheckpointError
from vkgemm._checkpoints.gguf_generation import END_TOKENS, SENTENCEPIECE_IDS
from vkgemm._checkpoints.pre_tokenizers import LIKE_LLAMA_3, SPLITS
from vkgemm._weights.gguf.messages import quote

if TYPE_CHECKING:
    from transformers import TokenizersBackend

Metadata = Mapping[str, Any]  # as `load_gguf` gives it: a value has whatever type the file states
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


def build_tokenizer(metadata: Metadata, remedy: str) -> TokenizersBackend:
    """The file's tokenizer. `remedy` ends the message for a vocabulary that cannot be rebuilt."""
    from transformers import TokenizersBackend

    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    model, pre = keys.get("model", "none"), keys.get("pre", "default")
    if model in ("none", "no_vocab"):
        raise ValueError(f"the GGUF file holds no tokenizer; {remedy}")
    if model not in ("gpt2", "llama", "gemma4"):
        raise UnsupportedCheckpointError(
            f"the GGUF file's tokenizer is of the unsupported kind {quote(model)}; {remedy}"
        )
    if model == "gpt2" and pre == "default":
        raise ValueError(f"the GGUF file does not say which pre-tokenizer its vocabulary needs; {remedy}")
    if model == "gpt2" and str(pre) not in SPLITS:
        raise UnsupportedCheckpointError(f"the GGUF file's pre-tokenizer {quote(pre)} is not supported; {remedy}")
    if model != "llama" and (scheme := keys.get("metaspace.prepend_scheme", "never")) != "never":
        raise UnsupportedCheckpointError(f"the GGUF file's prepend_scheme {quote(scheme)} is not supported; {remedy}")
    # It starts empty, because transformers would take seconds to copy what it is given.
    tokenizer = TokenizersBackend(tokenizer_object=Tokenizer(BPE()), padding_side="left")
    try:
        _fill(tokenizer, keys, model, pre)
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise ValueError(f"the GGUF file's vocabulary is damaged ({quote(error)}); {remedy}") from None
    tokenizer.chat_template = chat_templates(metadata, tokenizer.bos_token if tokenizer.add_bos_token else None)
    return tokenizer


def _fill(tokenizer: TokenizersBackend, keys: Metadata, model: str, pre: str) -> None:
    tokens, backend = keys["tokens"], tokenizer.backend_tokenizer
    ids = {token: id for id, token in enumerate(tokens)}
    if model == "llama":
        merges = _merges_by_score(dict(zip(tokens, keys.get("scores", [0] * len(tokens)), strict=True)))
    else:
        merges = [(merge[: (space := merge.index(" ", 1))], merge[space + 1 :]) for merge in keys["merges"]]
    if model == "gpt2":
        backend.model = BPE(ids, merges, ignore_merges=pre in LIKE_LLAMA_3 or pre == "glm4")
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITS[pre]]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()
    else:
        backend.model = BPE(ids, merges, byte_fallback=True)
        prefix = int(model == "llama" and keys.get("add_space_prefix", True))
        backend.normalizer = normalizers.Sequence([*[normalizers.Prepend(" ")] * prefix, normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", prefix)]
        backend.decoder = decoders.Sequence(steps)
    backend.add_tokens(_whole_tokens(tokens, keys))
    for role, key in _ROLES.items():
        id = keys.get(f"{key}_token_id", SENTENCEPIECE_IDS.get(role, -1) if model == "llama" else -1)
        if 0 <= id < len(tokens):
            setattr(tokenizer, f"{role}_token", tokens[id])
    adds_bos = model == "gemma4" or keys.get("add_bos_token", model == "llama" or pre in LIKE_LLAMA_3)
    for name, adds in ("add_bos_token", adds_bos), ("add_eos_token", keys.get("add_eos_token", False)):
        setattr(tokenizer, name, adds)


def _merges_by_score(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """SentencePiece as BPE: every way to join two pieces into a third, with the best of those first."""
    cuts = ((piece[:cut], piece[cut:]) for piece in scores for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in cuts if left in scores and right in scores]
    return sorted(merges, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0]), -len(pair[1])))


def _whole_tokens(tokens: Sequence[str], keys: Metadata) -> list[AddedToken]:
    """The tokens that are found in the text before it is cut."""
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
