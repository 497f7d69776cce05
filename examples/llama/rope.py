"""Every rope scaling is a divisor for each pair's frequency, and a gain on q and k."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray


def scaling(rope: Mapping[str, Any], head_dim: int) -> tuple[NDArray[np.float32] | None, float]:
    """The divisors, if any, and the gain, for parameters under the names of transformers' `rope_parameters`."""
    kind, factor = rope.get("rope_type", "default"), rope.get("factor", 1.0)
    if kind not in ("default", "linear", "llama3", "yarn"):
        raise ValueError(f"the rope scaling {kind!r} is not supported; these are: linear, llama3, yarn")
    for name, value in ("base", rope["rope_theta"]), ("factor", factor):
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise ValueError(f"the rope's {name} must be a positive number, not {value!r}")
    if kind == "default" or (kind == "linear" and factor == 1):
        return None, 1.0
    # Both others slow the long waves by `factor`, keep the short ones, and blend between them.
    pairs, kept, gain = np.arange(head_dim // 2), np.zeros(head_dim // 2), 1.0
    if kind != "linear":
        turns = rope["original_max_position_embeddings"] / (2 * np.pi)  # of the fastest pair, in training
        slowing = 2 * math.log(rope["rope_theta"]) / head_dim  # from one pair to the next, as a logarithm
    if kind == "llama3":
        kept = np.interp(turns * np.exp(-slowing * pairs), [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    elif kind == "yarn":
        first, last = (math.log(turns / n) / slowing for n in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1))
        if rope.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_dim - 1)
        kept = 1 - np.clip((pairs - first) / max(last - first, 1e-3), 0, 1)
        gain = rope.get("attention_factor") or _yarn_gain(factor, rope.get("mscale"), rope.get("mscale_all_dim"))
    return (1 / (kept + (1 - kept) / factor)).astype(np.float32), gain


def _yarn_gain(factor: float, above: float | None, below: float | None) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    return (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth
