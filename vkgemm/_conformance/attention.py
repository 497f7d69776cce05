"""`attention` over formats, head sizes, lengths and views."""

import functools
from collections.abc import Iterator

import numpy as np

from vkgemm._conformance.attention_call import Attention
from vkgemm._conformance.case import Case
from vkgemm._conformance.expect import BF16, F32
from vkgemm._conformance.layouts import CONTIGUOUS, LAYOUTS, TOKENS_FIRST
from vkgemm._plan.attention.problem import KV_TYPES
from vkgemm._weights.formats import FORMATS


def cases() -> Iterator[Case]:
    for group in (_large, _formats, _heads, _lengths, _decoding, _views):
        for problem in group():
            yield from problem.cases()


def _formats() -> Iterator[Attention]:
    yield Attention("ragged", out_layout=None, return_lse=False)
    yield Attention("ragged", q_dtype=F32, k_format="F32", out_layout=None)
    yield Attention("ragged", q_dtype=BF16, k_format="BF16", out_layout=None, rare=True)
    yield Attention("v-BF16", q_dtype=F32, v_format="BF16", rare=True)
    # Each quantized format serves once for keys and once for values.
    formats = [format for format in KV_TYPES if format in FORMATS]
    for k_format, v_format in zip(formats, formats[1:] + formats[:1], strict=True):
        yield Attention(f"v-{v_format}", k_format=k_format, v_format=v_format, rare=k_format not in ("Q8_0", "Q5_1"))
    yield Attention("from-key-3", k_format="Q8_0", v_format="Q4_0", kv_view=np.s_[:, :, 3:70])
    yield Attention("second-head", heads=3, k_format="Q8_0", v_format="Q4_0", kv_view=np.s_[:, 1:])


def _heads() -> Iterator[Attention]:
    for d in (40, 72, 80, 96, 112, 192, 256):
        yield Attention(f"d{d}", d=d, rare=d != 72)
    yield Attention("d192-dv128", d=192, dv=128, rare=True)
    yield Attention("d576-dv512", d=576, dv=512, rare=True)
    wide = functools.partial(Attention, heads=10, kv_heads=1, rare=True)
    yield wide("d512", {"causal": True, "window": (50, 0)}, d=512)
    yield wide("d512-F32-split", d=512, q_dtype=F32, qk_precision="float16", splits=3)
    yield wide("d512", d=512, k_format="Q8_0", qk_precision="float16")
    yield wide("latent", {"causal": True}, d=576, dv=512, is_latent=True)
    yield wide(
        "latent-decoding", {"kv_lengths": [300, 9]}, queries=1, keys=300, d=576, dv=512, is_latent=True, splits=4
    )
    # These are padded to the usual size.
    yield Attention("d61-dv59", d=61, dv=59)
    yield Attention("d57-contiguous", d=57, q_layout=CONTIGUOUS, kv_layout=CONTIGUOUS, out_layout=CONTIGUOUS)
    yield Attention("heads24", {"causal": True}, heads=24, rare=True)
    yield Attention(
        "heads2-d1-dv3", {"causal": True}, heads=2, d=1, dv=3, make_v=lambda rng, shape: rng.random(shape), rare=True
    )
    yield Attention("one-kv-head", heads=3, kv_heads=1)


def _lengths() -> Iterator[Attention]:
    for keys in (0, 1, 16, 63, 64, 65):
        yield Attention(f"lk{keys}", keys=keys)
    yield Attention("lk0-sinks", {"sinks": np.arange(6.0)}, keys=0)
    yield Attention("rows-for-one-subgroup", queries=1, tallest_tile=True)
    yield Attention("lq0", queries=0)
    yield Attention("batch0", batch=0)
    for splits in (1, 3):
        yield Attention(f"unused-slots-in-{splits}", {"kv_lengths": [48, 128]}, keys=128, splits=splits)
        yield Attention(f"empty-sequence-in-{splits}", {"kv_lengths": [0, 1]}, splits=splits)


def _decoding() -> Iterator[Attention]:
    options = {"causal": True, "kv_lengths": [300, 131]}
    for queries in range(1, 17):
        yield Attention(f"lq{queries}-split", options, queries=queries, keys=300, splits=3)
    yield Attention("lq1-split-40-ways", options | {"sinks": np.arange(6.0)}, queries=1, keys=300, splits=40)
    yield Attention("lq1-split-window", options | {"window": (99, 0)}, queries=1, keys=300, splits=3)
    yield Attention(
        "lq1-split", options, queries=1, keys=300, d=96, k_format="Q8_0", v_format="Q4_0", splits=3, rare=True
    )


def _views() -> Iterator[Attention]:
    for name, layout in (LAYOUTS | {"tokens-first": TOKENS_FIRST}).items():
        yield Attention(f"q-{name}", q_layout=layout)
        yield Attention(f"kv-{name}", kv_layout=layout)
        yield Attention(f"out-{name}", out_layout=layout)
        yield Attention(f"out-{name}-split", out_layout=layout, splits=3)
    yield Attention("kv-reversed", {"causal": True}, kv_view=np.s_[:, ::-1, ::-1])


def _large() -> Iterator[Attention]:
    """Enough work that the planner takes its big tiles, and splits the keys as it sees fit."""
    causal, ragged = {"causal": True}, {"causal": True, "kv_lengths": [8191, 2500]}
    for name, options, batch, queries, keys, d, k_format, v_format in (
        ("large-causal", causal, 1, 1031, 1100, 128, "F16", "F16"),
        ("large-window", {"window": (300, 17)}, 1, 1100, 1031, 64, "F16", "F16"),
        ("large-d256", {}, 1, 521, 600, 256, "F16", "F16"),
        ("large-v-Q4_0", causal, 1, 521, 1100, 128, "Q8_0", "Q4_0"),
        ("large-decode", ragged, 2, 1, 8200, 128, "F16", "F16"),
        ("large-decode", ragged, 2, 3, 8200, 128, "Q4_0", "Q4_0"),
    ):
        yield Attention(
            name, options, batch, 32, 8, queries, keys, d, k_format=k_format, v_format=v_format, splits=None, large=True
        )
