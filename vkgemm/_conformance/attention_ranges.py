"""`attention` on values that float16 cannot hold, whose sums it cannot, or for whose logits it has too few digits."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkgemm._conformance.attention_call import Attention, Maker
from vkgemm._conformance.case import Case
from vkgemm._conformance.expect import BF16, F16, F32
from vkgemm._conformance.layouts import Shape
from vkgemm._conformance.products import normal


def cases() -> Iterator[Case]:
    for group in (_within_float16, _beyond_float16, _large_logits):
        for problem in group():
            yield from problem.cases()


def _all(value: float) -> Maker:
    return lambda rng, shape: np.full(shape, value)


def _sized(first: float, last: float | None = None) -> Maker:
    """Rows whose size goes from `first` to `last` along the sequence."""
    return lambda rng, shape: normal(rng, shape) * np.geomspace(first, last or first, shape[2])[:, None]


def _around(offset: float) -> Maker:
    return lambda rng, shape: normal(rng, shape) + offset


def _one_nan(rng: np.random.Generator, shape: Shape) -> NDArray[Any]:
    values = normal(rng, shape)
    values[0, 1, 5, 7] = np.nan
    return values


def _within_float16() -> Iterator[Attention]:
    for splits in (1, 3):
        yield Attention(
            f"v2000-in-{splits}", heads=3, kv_heads=1, keys=4096, make_q=_all(0), make_v=_all(2000), splits=splits
        )
    yield Attention("v65504", make_v=_all(65504))
    yield Attention("q30-k30", d=128, make_q=_all(30), make_k=_all(30), rare=True)
    yield Attention("q30-k-30", d=128, make_q=_all(30), make_k=_all(-30), rare=True)
    yield Attention("peaked-logits", make_q=_sized(30))
    yield Attention("nan-in-q", make_q=_one_nan)
    # The scale brings the logits back to about 1, so that an error in q shows.
    yield Attention("tiny-q", {"scale": 1250}, k_format="Q8_0", v_format="Q4_0", make_q=_sized(1e-4))


def _beyond_float16() -> Iterator[Attention]:
    for format, dtype, splits in (("F32", F32, 1), ("F32", F32, 3), ("BF16", BF16, 1)):
        for name, options, q, k, v in (
            ("huge-q-tiny-k", {}, _sized(1e30), _sized(1e-30), normal),
            ("tiny-q-huge-k", {}, _sized(1e-30), _sized(1e30), normal),
            ("huge-q-huge-k", {"scale": 1e-25}, _sized(1e12), _sized(1e12), normal),
            ("tiny-q-tiny-k", {"scale": 1e23}, _sized(1e-12), _sized(1e-12), normal),
            ("growing-q", {}, _sized(1e-20, 1), normal, normal),
            ("growing-k", {}, _sized(1e-9), _sized(1e-9, 1e9), normal),
            ("huge-v", {}, normal, normal, _sized(1e30)),
            ("tiny-v", {}, normal, normal, _sized(1e-30)),
            ("largest-v", {}, _all(0), normal, _all(3e38)),
            ("least-v", {}, normal, normal, _sized(1e-37)),
            ("least-q", {}, _sized(1e-37), _sized(1e37), normal),
            ("least-k", {}, _sized(1e37), _sized(1e-37), normal),
            ("growing-v", {}, normal, normal, _sized(1e-30, 1e30)),
            ("shrinking-v", {}, normal, normal, _sized(1e30, 1e-30)),
            ("growing-v-causal", {"causal": True}, normal, normal, _sized(1e-9, 1e9)),
        ):
            yield Attention(
                f"{name}-in-{splits}",
                options,
                q_dtype=dtype,
                k_format=format,
                make_q=q,
                make_k=k,
                make_v=v,
                splits=splits,
                rare=format != "F32",
            )


def _large_logits() -> Iterator[Attention]:
    """The size of q is the standard deviation of the logits."""
    single = functools.partial(Attention, q_dtype=F32, k_format="F32")
    for spread in (32, 100, 1000):
        yield single(f"spread-{spread}", make_q=_sized(spread))
    for offset in (100, 3000):
        yield single(f"key-offset-{offset}", make_k=_around(offset))
    yield single("spread-split", {"causal": True}, make_q=_sized(100), splits=3)
    for d, format in ((72, "F32"), (128, "F32"), (256, "Q8_0")):
        yield single(f"spread-d{d}", k_format=format, make_q=_sized(300), d=d, rare=True)
    for format in ("F16", "BF16", "Q8_0", "Q4_1", "IQ4_NL"):
        rare = format not in ("F16", "Q8_0")
        yield Attention("spread-float32-q", q_dtype=F32, k_format=format, make_q=_sized(1000), rare=rare)
    for dtype, format in ((F16, "F32"), (F16, "Q5_0"), (BF16, "BF16")):
        yield Attention(f"spread-{dtype.name}-q", q_dtype=dtype, k_format=format, make_q=_sized(1000), rare=True)
    large = functools.partial(single, batch=1, heads=32, kv_heads=8, keys=1100, d=128, splits=None, large=True)
    for format in ("F32", "F16", "Q8_0"):
        yield single("rounded-q-and-k", k_format=format, qk_precision="float16", rare=format != "F16")
        for queries in (1, 521):
            yield large(f"large-spread-lq{queries}", queries=queries, k_format=format, make_q=_sized(100))
