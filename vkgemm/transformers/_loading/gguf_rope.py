"""A GGUF file's rope, read as llama.cpp reads it, as transformers' `rope_parameters`."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkgemm._weights.gguf.messages import quote
from vkgemm._weights.gguf.model import GGUFModel
from vkgemm.transformers._loading.gguf_keys import Keys

_TABLES = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")  # divide the frequencies
_LLAMA_3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def rope_parameters(keys: Keys, file: GGUFModel, rotated: int) -> dict[str, Any]:
    """`rotated` counts the values of a head that turn."""
    kind = keys.own("rope.scaling.type", "linear")
    factor = keys.own("rope.scaling.factor", keys.own("rope.scale_linear")) or 1.0
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise ValueError(f"the rope scaling {quote(kind)} is not supported")
    if not 0 < factor < math.inf:
        raise ValueError(f"the rope scaling's factor must be positive, not {factor}")
    factor, gain = 1.0 if kind == "none" else factor, keys.own("rope.scaling.attn_factor", 1.0)
    base, context = keys.own("rope.freq_base", 10000.0), keys.size("context_length")
    original = keys.own("rope.scaling.original_context_length") or context
    tables = [factor * np.asarray(file[name], float) for name in _TABLES if name in file]
    if any(table.shape != (rotated // 2,) for table in tables):
        raise ValueError(f"its table of rope factors does not hold {rotated // 2} numbers")

    def rope(rope_type: str, **more: Any) -> dict[str, Any]:
        return {"rope_type": rope_type, "rope_theta": base, **more}

    if kind == "yarn":
        if tables:
            raise ValueError("YaRN together with a table of rope factors is not supported")
        return rope(
            "yarn",
            factor=factor,
            original_max_position_embeddings=original,
            attention_factor=gain * keys.own("rope.scaling.yarn_attn_factor", 1 + 0.1 * math.log(factor)),
            beta_fast=keys.own("rope.scaling.yarn_beta_fast", 32.0),
            beta_slow=keys.own("rope.scaling.yarn_beta_slow", 1.0),
            truncate=keys.own("rope.scaling.yarn_truncate", keys.architecture != "gpt-oss"),
        )
    if gain == 1 and not tables:
        return rope("default") if factor == 1 else rope("linear", factor=factor)
    if gain == 1 and len(tables) == 1:
        table = tables[0]
        if _is_llama_3(table, base):
            return rope("llama3", factor=float(table.max()), **_LLAMA_3)
        if np.all((table == 1) | (table > 1e20)) and np.all(np.diff(table) >= 0):  # Gemma 4 stops its slow pairs
            return rope("proportional", partial_rotary_factor=float(np.mean(table == 1)))
    # LongRoPE can state any table, but comes last because it reads the positions on the host in every step.
    tables = tables or [np.full(rotated // 2, factor)]
    return rope(
        "longrope",
        short_factor=tables[0].tolist(),
        long_factor=tables[-1].tolist(),
        factor=max(context / original, 1.0),
        original_max_position_embeddings=original,
        attention_factor=gain,
    )


def _is_llama_3(table: NDArray[Any], base: float) -> bool:
    low, high, context = _LLAMA_3.values()
    turns = context * base ** -np.linspace(0, 1, len(table), endpoint=False) / (2 * np.pi)
    kept = np.interp(turns, [low, high], [0, 1])
    return bool(np.allclose(1 / table, kept + (1 - kept) / table.max(), rtol=1e-5, atol=0))
