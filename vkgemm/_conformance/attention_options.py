"""The options of `attention`, alone and together."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkgemm._conformance.attention_call import BATCH, HEADS, KEYS, QUERIES, Attention, Maker
from vkgemm._conformance.case import Case
from vkgemm._conformance.expect import BF16, F16, F32
from vkgemm._conformance.layouts import LAYOUTS, Shape
from vkgemm._conformance.products import normal

_SLOPES = 2.0 ** -np.linspace(1, 8, HEADS)
_SINKS = np.array([-np.inf, -30, 0, 2, 4, 7])


def cases() -> Iterator[Case]:
    for group in (_positions, _logits, _boolean_masks, _additive_masks, _masks_with_runs, _together):
        for problem in group():
            yield from problem.cases()


def _positions() -> Iterator[Attention]:
    for causal, name in ((True, "causal"), ("upper_left", "upper-left")):
        yield Attention(name, {"causal": causal})
        yield Attention(f"{name}-square", {"causal": causal}, keys=QUERIES)
        yield Attention(f"{name}-few-keys", {"causal": causal}, keys=20)
        yield Attention(f"{name}-lengths", {"causal": causal, "kv_lengths": [50, 9]})
        yield Attention(f"{name}-window", {"causal": causal, "window": (20, 5)})
        yield Attention(f"{name}-split", {"causal": causal, "kv_lengths": [KEYS, 9]}, splits=3)
    for window in ((0, 0), (9, 4), (33, None), (None, 3), (1 << 40, 1 << 40)):
        yield Attention("window-{}-{}".format(*window), {"window": window})
    yield Attention("window-lengths", {"window": (9, 4), "kv_lengths": [70, 20]})


def _logits() -> Iterator[Attention]:
    for scale in (0.3, -0.1, 0):
        yield Attention(f"scale{scale}", {"scale": scale, "causal": True})
    for softcap in (0.5, 30, 1e6):
        yield Attention(f"softcap{softcap:g}", {"softcap": softcap, "scale": 0.5}, rare=True)
    yield Attention("alibi", {"alibi_slopes": _SLOPES}, rare=True)
    yield Attention("alibi-by-sequence", {"alibi_slopes": [_SLOPES, _SLOPES[::-1]], "kv_lengths": [60, 20]}, rare=True)
    yield Attention("alibi-upper-left", {"alibi_slopes": _SLOPES.astype(F16), "causal": "upper_left"}, rare=True)
    for splits in (1, 3):
        yield Attention(f"sinks-in-{splits}", {"sinks": _SINKS}, splits=splits)
        options = {"sinks": _SINKS.astype(BF16), "causal": True, "kv_lengths": [0, 20]}
        yield Attention(f"sinks-without-keys-in-{splits}", options, splits=splits)


def _kept(*mask_shape: int) -> Maker:
    return lambda rng, shape: rng.random(mask_shape or shape) < 0.7


def _boolean_masks() -> Iterator[Attention]:
    for shape in ((KEYS,), (1, KEYS), (QUERIES, 1), (QUERIES, KEYS), (8, QUERIES, KEYS), (BATCH, 1, 1, KEYS)):
        yield Attention("mask-" + "x".join(map(str, shape)), {"mask": _kept(*shape)}, heads=8)
    for name, layout in LAYOUTS.items():
        yield Attention(f"mask-{name}", {"mask": _kept(), "causal": True}, heads=8, mask_layout=layout)
    yield Attention("mask-all", {"mask": np.zeros((1, 1), bool)}, heads=8)
    later_rows, key = np.arange(QUERIES)[:, None] >= 5, np.arange(4096)
    for name, allowed in (("first", key < 5), ("last", key >= 4091)):
        for splits in (1, 3):
            options = {"mask": later_rows & allowed}
            yield Attention(
                f"{name}-5-keys-in-{splits}", options, heads=4, kv_heads=1, keys=4096, splits=splits, rare=splits > 1
            )


def _added(dtype: np.dtype[Any], masked: float) -> Maker:
    def make(rng: np.random.Generator, shape: Shape) -> NDArray[Any]:
        """Row 0 is masked whole, and row 1 but for its last key."""
        mask = np.where(rng.random(shape) < 0.7, normal(rng, shape), masked)
        mask[:, :, :2] = masked
        mask[:, :, 1, -1] = 0
        return mask.astype(dtype)

    return make


def _additive_masks() -> Iterator[Attention]:
    for dtype in (F32, F16):
        yield Attention(f"mask-{dtype.name}-inf", {"mask": _added(dtype, -np.inf)}, rare=dtype == F16)
        yield Attention(
            f"mask-{dtype.name}-min", {"mask": _added(dtype, float(np.finfo(dtype).min))}, rare=dtype == F16
        )
    lowest = _added(F32, float(np.finfo(np.float32).min))
    yield Attention("mask-float32-min-causal", {"mask": lowest, "causal": True, "kv_lengths": [KEYS, 40]})
    yield Attention("mask-float32-min-split", {"mask": lowest}, splits=3, rare=True)


def _masks_with_runs() -> Iterator[Attention]:
    """Long enough for the pass that finds which keys a tile can skip, and for which it need not read the mask."""
    query, key = np.arange(150)[:, None], np.arange(1203)
    patterns = {
        "causal": key <= 8 * query,
        "documents": key // 300 == query // 40,
        "sinks-and-window": (key < 4) | (abs(key - 8 * query) < 300),
        "padding": (key < np.array([1100, 0])[:, None, None, None]) & (key >= 70),
    }
    long = functools.partial(Attention, heads=4, kv_heads=2, queries=150, keys=1203, d=32)
    for name, kept in patterns.items():
        yield long(f"mask-{name}", {"mask": kept}, splits=1, rare=name != "documents")
    for dtype in (F32, F16, BF16):
        added = np.where(patterns["causal"], np.where((key == 200) & (query == 140), 3, -0.0), -np.inf).astype(dtype)
        yield long(f"mask-{dtype.name}-causal", {"mask": added[:, :1200]}, keys=1200, splits=1, rare=True)
    options = {"mask": patterns["documents"], "causal": True, "kv_lengths": [1203, 500]}
    yield long("mask-documents-split", options, splits=3, rare=True)
    yield long(
        "mask-documents-large", {"mask": np.tile(patterns["documents"], (8, 1))}, heads=32, queries=1200, large=True
    )


def _together() -> Iterator[Attention]:
    options = {
        "scale": 0.2,
        "mask": _added(BF16, -np.inf),
        "causal": True,
        "window": (40, None),
        "kv_lengths": [70, 30],
        "softcap": 3.0,
        "alibi_slopes": _SLOPES,
        "sinks": _SINKS,
    }
    yield Attention("every-option", options)
    yield Attention("every-option-split", options, q_dtype=BF16, k_format="Q5_1", v_format="F16", splits=3, rare=True)
