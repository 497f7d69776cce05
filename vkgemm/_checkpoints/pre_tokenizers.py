"""How byte-level BPE cuts a text before it merges. A GGUF file only names the way, in `tokenizer.ggml.pre`."""

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _by_words(digits: str, marks: str = "") -> str:
    """`marks` are what counts as a letter, besides letters."""
    return rf"{_SUFFIX}|{_LEAD}[\p{{L}}{marks}]+|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_capitals(digits: str, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_BLOOM = r" ?[^(\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_CJK = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_MARKS = r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_DEEPSEEK_WORDS = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA_3_NAMES, _TEKKEN_NAMES = (
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano",
    "tekken pixtral",
)
# These begin a text with BOS unless the file says otherwise, and take a word that is a token whole, with no merging.
LIKE_LLAMA_3 = (*_LLAMA_3_NAMES.split(), *_TEKKEN_NAMES.split())
# Each name's patterns cut the text in turn.
SPLITS = {
    name: patterns
    for names, patterns in {
        f"{_LLAMA_3_NAMES} dbrx smaug-bpe glm4 chatglm-bpe": [_by_words(_THREE_DIGITS)],
        "qwen2 deepseek-r1-qwen kormo f2llmv2 megrez stablelm2 hunyuan solar-open grok-2": [_by_words(_DIGIT)],
        "qwen35": [_by_words(_DIGIT, r"\p{M}")],
        _TEKKEN_NAMES: [_by_capitals(_DIGIT)],
        "gpt-4o llama4 kanana2 talkie minimax-m2": [_by_capitals(_THREE_DIGITS, f"{_SUFFIX}?")],
        "gpt-2 phi-2 mpt olmo jais trillion exaone4 gigachat mellum granite-docling": [_GPT2],
        "smollm starcoder refact command-r codeshell exaone minerva-7b": [_DIGIT, _GPT2],
        "bloom poro-chat gpt3-finnish": [_BLOOM],
        "viking": [_BLOOM, _DIGIT],
        "falcon": [r"[\p{P}$+<=>^~|`]+", _GPT2, r"[0-9]{3}"],
        "deepseek-coder": [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT],
        "deepseek-llm": [r"[\r\n]", r"\s?[\p{Lu}\p{Ll}\p{Lt}]+", _DEEPSEEK_MARKS, r"\s+\z", _CJK, r"\p{N}+"],
        "deepseek-v3 hunyuan-dense": [_THREE_DIGITS, r"[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK_WORDS],
    }.items()
    for name in names.split()
}
