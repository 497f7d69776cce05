"""The options of `attention`, and the checks of its arguments."""

import numbers
from typing import Any, NamedTuple

from vkgemm._core.dtypes import FLOAT_TYPES, type_name
from vkgemm._core.errors import UnsupportedError
from vkgemm._plan.attention.batch import Batch, batch_of
from vkgemm._plan.attention.problem import KV_TYPES
from vkgemm._plan.checks import broadcasts_to, check_floats
from vkgemm._plan.layout import Layout
from vkgemm._plan.paths import check_path

NO_LIMIT = 1 << 29  # also the longest sequence, so that positions and reaches add up within 32 bits
SMALLEST_FLOAT, LARGEST_FLOAT = 1.2e-38, 3.4e38


class Options(NamedTuple):
    scale: float | None
    softcap: float | None
    reach_left: int  # how far from its own position a query sees
    reach_right: int
    upper_left: bool
    return_lse: bool
    path: str | None
    may_round: bool  # q and k, to float16
    ring: bool = False
    values_in_keys: bool = False  # v is a view of the start of each key


def parse_options(
    scale: Any,
    softcap: Any,
    causal: Any,
    window: Any,
    return_lse: Any,
    path: Any,
    qk_precision: object = "float32",
    ring: bool = False,
) -> Options:
    check_path("attention", path)
    if not isinstance(qk_precision, str) or qk_precision not in ("float32", "float16"):
        raise ValueError(f'attention: qk_precision must be "float32" or "float16", not {qk_precision!r}')
    if getattr(causal, "ndim", 0) or causal not in (False, True, "upper_left"):
        raise ValueError(f'attention: causal must be False, True (lower right) or "upper_left", not {causal!r}')
    left = right = NO_LIMIT
    if window is not None:
        if not (isinstance(window, tuple | list) and len(window) == 2 and all(map(_is_reach, window))):
            raise ValueError(
                f"attention: window must be (left, right), each a count of keys or None for no limit, not {window!r}"
            )
        left, right = (NO_LIMIT if side is None else min(int(side), NO_LIMIT) for side in window)
    scale, softcap = _finite("scale", scale), _finite("softcap", softcap)
    if softcap and softcap < SMALLEST_FLOAT:
        raise ValueError(f"attention: softcap must be positive in float32, or None or 0 for no cap, not {softcap}")
    reach = left, 0 if causal else right, causal == "upper_left"
    return Options(scale, softcap or None, *reach, bool(return_lse), path, qk_precision == "float16", bool(ring))


def check_ring(options: Options, queries: int, slots: int) -> None:
    if options.upper_left or options.reach_left + queries > slots:
        raise ValueError(
            f"attention: a ring of {slots} keys needs a window whose left side and {queries} queries come to no more, "
            "with the queries at its end"
        )


def check_operands(
    q: Layout,
    k: Layout,
    v: Layout,
    mask: Layout | None,
    lengths: Layout | None,
    slopes: Layout | None,
    sinks: Layout | None,
    block_table: Layout | None,
    offsets: Layout | None,
    ring: bool = False,
) -> Batch:
    check_floats("attention", q=q, alibi_slopes=slopes, sinks=sinks)
    for name, layout in (("k", k), ("v", v)):
        if layout.type not in KV_TYPES:
            error = UnsupportedError if layout.quantized else TypeError
            raise error(f"attention: {name} must be one of {', '.join(KV_TYPES)}, not {type_name(layout.type)}")
        if layout.transposed:
            raise ValueError(f"attention: {name} {layout.shape} must be quantized along its last axis, not the keys")
    shapes = f"q {q.shape}, k {k.shape} and v {v.shape}"
    if {len(q.shape), len(k.shape), len(v.shape)} != {4}:
        raise ValueError(
            f"attention: {shapes} must each be [batch, heads, length, size]; add a missing axis with [None]"
        )
    batch = batch_of(q, k, lengths, block_table, offsets)
    (planes, heads, queries, d), kv_heads, keys = q.shape, k.shape[1], batch.keys
    if ring:
        if block_table or offsets or not lengths:
            raise ValueError("attention: a ring needs kv_lengths, and takes no block_table or q_offsets")
        batch = batch._replace(keys=(keys := mask.shape[-1] if mask and mask.shape else NO_LIMIT - 1))
    has_entries = batch.page or batch.has_packed_keys or k.shape[0] == batch.sequences
    if k.shape[:3] != v.shape[:3] or not has_entries or k.shape[3] != d or not d * v.shape[3] * kv_heads:
        raise ValueError(
            f"attention: {shapes} must be [b, hq, lq, d], [b, hkv, lk, d] and [b, hkv, lk, dv], "
            "with hkv, d and dv at least 1"
        )
    if heads % kv_heads:
        raise ValueError(
            f"attention: the {heads} query heads must be a multiple of the {kv_heads} KV heads in {shapes}; "
            "if these are [b, l, h, d], pass transpose(0, 2, 1, 3) of each"
        )
    if max(queries * heads, keys) >= NO_LIMIT:
        raise UnsupportedError(f"attention: {shapes} are too long; split them and use merge_attention")
    if mask and mask.type not in (*FLOAT_TYPES, "BOOL"):
        raise TypeError(f"attention: mask must be boolean (True keeps) or floats to add, not {type_name(mask.type)}")
    if mask and not broadcasts_to(mask.shape, (planes, heads, queries, keys)):
        raise ValueError(
            f"attention: mask {mask.shape} does not broadcast to [b, hq, lq, lk] = {(planes, heads, queries, keys)}"
        )
    if lengths and lengths.type != "I32":
        raise TypeError(f"attention: kv_lengths must be int32 or int64, not {type_name(lengths.type)}")
    for name, given, allowed in (
        ("kv_lengths", lengths, [(batch.sequences,)]),
        ("alibi_slopes", slopes, [(heads,), (batch.sequences, heads)]),
        ("sinks", sinks, [(heads,)]),
    ):
        if given and given.shape not in allowed:
            raise ValueError(
                f"attention: {name} must have shape {' or '.join(map(str, allowed))} for q {q.shape}, not {given.shape}"
            )
    return batch


def _is_reach(side: Any) -> bool:
    return side is None or (isinstance(side, numbers.Integral) and not isinstance(side, bool) and int(side) >= 0)


def _finite(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"attention: {name} must be a number or None, not {value!r}")
    size = abs(int(value) if isinstance(value, numbers.Integral) else float(value))  # float() overflows on a long int
    if not size < LARGEST_FLOAT:
        raise ValueError(f"attention: {name} must be finite, not {value}")
    return float(value)
