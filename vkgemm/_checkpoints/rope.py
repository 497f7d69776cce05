"""Rope scalings, as transformers' `rope_parameters`: those of a GGUF file, and what any does to the frequencies."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vkgemm._checkpoints.errors import UnsupportedCheckpointError
from vkgemm._checkpoints.gguf_keys import Keys, Settings
from vkgemm._weights.gguf.messages import quote

# Tensors that divide the frequencies: one for any length, or a pair for short and for long sequences.
TABLES = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_LLAMA_3 = {"low_freq_factor": 1.0, "original_max_position_embeddings": 8192}


class Scaling(NamedTuple):
    divisors: NDArray[np.float64]  # [rotated / 2]: of each pair's frequency
    gain: float  # of q and of k


def rope_parameters(keys: Keys, rotated: int) -> Settings:
    """A GGUF file's rope, with its `TABLES`. `rotated` counts the values of a head that turn."""
    kind, base = keys.get("rope.scaling.type", "linear"), keys.number("rope.freq_base", 10000.0)
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise UnsupportedCheckpointError(f"the rope scaling {quote(kind)} is not supported")
    old_factor, context = keys.number("rope.scale_linear", 0), keys.size("context_length")
    factor = keys.number("rope.scaling.factor", 0) or old_factor or 1.0
    factor, gain = 1.0 if kind == "none" else factor, keys.number("rope.scaling.attn_factor", 1.0)
    original = keys.size("rope.scaling.original_context_length", 0) or context
    yarn: Settings = {
        "factor": factor,
        "original_max_position_embeddings": original,
        "attention_factor": gain * gain_of_yarn(factor),
        "beta_fast": keys.number("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": keys.number("rope.scaling.yarn_beta_slow", 1.0),
        "truncate": bool(keys.get("rope.scaling.yarn_truncate", keys.architecture != "gpt-oss")),
    }

    def rope(rope_type: str, **more: object) -> Settings:
        return {"rope_type": rope_type, "rope_theta": base, **more}

    if kind == "yarn":
        stated = rope("yarn", **yarn)
    else:
        stated = rope("default") if factor == 1 else rope("linear", factor=factor)
    tables = _tables(keys, rotated)
    if not tables and (gain == 1 or kind == "yarn"):
        return stated
    divisors, yarn_gain = scaling(stated, rotated)
    tables, gain = [divisors * table for table in tables] or [divisors], yarn_gain if kind == "yarn" else gain
    if gain == 1 and len(tables) == 1:
        table = tables[0]
        for high in 4.0, 1 + 1e-9:  # as in Llama 3, and in Llama 4, whose 1 transformers would warn of
            llama_3 = rope("llama3", factor=float(table.max()), high_freq_factor=high, **_LLAMA_3)
            if np.allclose(table, scaling(llama_3, rotated).divisors, rtol=1e-5, atol=0):
                return llama_3
        stops_slow_pairs = np.all((table == 1) | (table > 1e20)) and np.all(np.diff(table) >= 0)  # as in Gemma 4
        if stops_slow_pairs and rotated == head_size(keys):
            return rope("proportional", partial_rotary_factor=share(int(np.sum(table == 1)), len(table)))
    # LongRoPE can state any table, but comes last because it reads the positions on the host in every step.
    return rope(
        "longrope",
        short_factor=tables[0].tolist(),
        long_factor=tables[-1].tolist(),
        factor=max(context / original, 1.0),
        original_max_position_embeddings=original,
        attention_factor=gain,
    )


def head_size(keys: Keys) -> int:
    return keys.size("attention.key_length", keys.size("embedding_length") // keys.size("attention.head_count"))


def share(part: int, whole: int) -> float:
    """`part / whole`, as a number that gives `part` again when transformers multiplies it back and rounds down."""
    return part / whole if int(whole * (part / whole)) == part else math.nextafter(part / whole, 1)


def scaling(rope: Mapping[str, object], rotated: int) -> Scaling:
    """What `rope_parameters` do to a plain rope. Those that depend on the sequence's length are refused."""

    def number(name: str, default: float | None = None) -> float:
        value = default if rope.get(name) is None else rope[name]
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise ValueError(f"the rope's {name} must be a positive number, not {quote(value)}")
        return value

    kind, factor, base = rope.get("rope_type", "default"), number("factor", 1.0), number("rope_theta")
    if kind == "longrope" and rope.get("short_factor") == rope.get("long_factor"):
        return Scaling(np.array(rope["long_factor"], float), number("attention_factor"))
    if kind not in ("default", "linear", "llama3", "yarn"):
        raise UnsupportedCheckpointError(
            f"the rope scaling {quote(kind)} is not supported; these are: linear, llama3, yarn"
        )
    pairs = np.arange(rotated // 2)
    if kind in ("default", "linear"):
        return Scaling(np.full(len(pairs), factor if kind == "linear" else 1, float), 1.0)
    # Both others slow the long waves by `factor`, keep the short ones, and blend between them.
    turns = number("original_max_position_embeddings") / (2 * np.pi)  # of the fastest pair, in training
    slowing = 2 * math.log(base) / rotated  # from one pair to the next, as a logarithm
    if kind == "llama3":
        bounds = number("low_freq_factor"), number("high_freq_factor")
        kept, gain = np.interp(turns * np.exp(-slowing * pairs), bounds, [0, 1]), 1.0
    else:
        first, last = (math.log(turns / n) / slowing for n in (number("beta_fast", 32), number("beta_slow", 1)))
        if rope.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, rotated - 1)
        kept, gain = 1 - np.clip((pairs - first) / max(last - first, 1e-3), 0, 1), gain_of_yarn(factor)
        if rope.get("mscale") and rope.get("mscale_all_dim"):
            gain = gain_of_yarn(factor, number("mscale")) / gain_of_yarn(factor, number("mscale_all_dim"))
        gain = number("attention_factor", gain)
    return Scaling(1 / (kept + (1 - kept) / factor), gain)


def _tables(keys: Keys, rotated: int) -> list[NDArray[np.float64]]:
    names = tuple(name for name in TABLES if name in keys.file)
    if names not in ((), TABLES[:1], TABLES[1:]):
        raise ValueError(f"it needs one table of rope factors, or a short and a long one, not {', '.join(names)}")
    tables = [np.asarray(keys.file[name], float) for name in names]
    if not all(table.shape == (rotated // 2,) and np.all((table > 0) & (table < np.inf)) for table in tables):
        raise ValueError(f"its table of rope factors does not hold {rotated // 2} numbers above zero")
    return tables


def gain_of_yarn(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))
