"""The workloads for `attention`: m float16 queries for each head of one sequence. K and V are the weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._bench.workload import Shape, Subject, Sweep, Trial, Workload, sampled_indices
from vkgemm._oracle import reference, tolerances
from vkgemm._plan.attention.problem import KV_TYPES, element_bytes
from vkgemm._weights.formats import FORMATS
from vkgemm._weights.samples import random_weights

_GPU_DEFAULTS = Sweep(("F16", "Q8_0", "Q4_0"), ((32, 8, 4096, 128), (32, 8, 32768, 128)), (1, 4, 16, 512, 4096))
_CPU_DEFAULTS = Sweep(("F16", "Q8_0"), ((4, 2, 256, 64),), (1, 16))
_CHECKED_HEADS = 2
_CHECKED_QUERIES = 6
# With this many queries, reading K and V is a tiny part of a call, and a turn through every copy would take seconds.
_LONG_PREFILL = 1024
_LONG_PREFILL_COPIES = 6


class Sizes(NamedTuple):
    """What the numbers of a shape mean."""

    heads: int
    kv_heads: int
    keys: int
    d: int

    @property
    def kv_shape(self) -> Shape:
        return 1, self.kv_heads, self.keys, self.d

    def q_shape(self, m: int) -> Shape:
        return 1, self.heads, m, self.d

    def kv_bytes(self, format: str) -> int:
        return round(2 * math.prod(self.kv_shape) * element_bytes(format))

    def q_and_out_bytes(self, m: int, item_size: int = 2) -> int:
        return 2 * item_size * math.prod(self.q_shape(m))

    def flops(self, m: int, causal: bool) -> int:
        """Of both products, for the pairs of a query and a key that it sees."""
        seeing = min(m, self.keys)
        pairs = seeing * self.keys - seeing * (seeing - 1) // 2 if causal else m * self.keys
        return 4 * self.heads * pairs * self.d

    def visible(self, m: int, queries: NDArray[Any]) -> NDArray[np.bool_]:
        """The causal mask's rows for some of the m queries."""
        return np.asarray(np.arange(self.keys) <= queries[:, None] + self.keys - m)


def random_queries(sizes: Sizes, m: int) -> NDArray[Any]:
    """`[heads * m, d]`. The leading rows serve any smaller m."""
    return np.asarray(random_weights("F16", (sizes.heads * m, sizes.d), size=1))


def random_keys_and_values(sizes: Sizes, format: str) -> list[Any]:
    """Of unit size, as the queries are, so that the softmax is far from a plain mean."""
    return [random_weights(format, sizes.kv_shape, seed, size=1) for seed in (1, 2)]


class Answer:
    """A sample of the right result. It is worked out ahead, because a GPU that waits for it would drop its clock."""

    def __init__(self, sizes: Sizes, query_rows: NDArray[Any], k: Any, v: Any, m: int, causal: bool) -> None:
        heads, queries = sampled_indices(sizes.heads, _CHECKED_HEADS), sampled_indices(m, _CHECKED_QUERIES)
        self.places = [(head, query) for head in heads for query in queries]
        q = query_rows[: sizes.heads * m].reshape(sizes.q_shape(m))
        mask = sizes.visible(m, np.array(queries)) if causal else None

        def expected(head: int) -> NDArray[Any]:
            kv_head = head // (sizes.heads // sizes.kv_heads)
            its_k, its_v = (array[:, kv_head : kv_head + 1] for array in (k, v))
            return np.asarray(reference.attention(q[:, head : head + 1, queries], its_k, its_v, mask=mask)[0][0, 0])

        self._expected = np.concatenate([expected(head) for head in heads])

    def error(self, read_row: Callable[[int, int], NDArray[Any]]) -> float:
        """`read_row` takes a head and a query."""
        return reference.row_error(np.stack([read_row(*place) for place in self.places]), self._expected)


def _footprint(format: str, shape: Shape, largest_m: int) -> tuple[int, int]:
    sizes = Sizes(*shape)
    if format not in KV_TYPES:
        raise vg.UnsupportedError(f"K and V must be one of {', '.join(KV_TYPES)}")
    if format in FORMATS and sizes.d % (block := FORMATS[format].block_weights):
        raise vg.UnsupportedError(f"d = {sizes.d} is not a multiple of {format}'s block of {block}")
    if sizes.heads % sizes.kv_heads:
        raise vg.UnsupportedError(f"{sizes.heads} query heads are not a multiple of {sizes.kv_heads} KV heads")
    return sizes.kv_bytes(format), sizes.q_and_out_bytes(largest_m)


class _Queries:
    """One input and one output, whose leading rows serve every m and every format."""

    def __init__(self, device: vg.Device, shape: Shape, largest_m: int, *, causal: bool) -> None:
        self._device, self._sizes, self._causal = device, Sizes(*shape), causal
        self._host_rows = random_queries(self._sizes, largest_m)
        self._rows = vg.asarray(self._host_rows, device=device)
        self._out_rows = vg.empty(self._host_rows.shape, np.float16, device=device)

    def __call__(self, format: str) -> Subject:
        k, v = random_keys_and_values(self._sizes, format)
        return Subject(
            upload=lambda: [vg.asarray(array, device=self._device) for array in (k, v)],
            trial=lambda m: self._trial(format, Answer(self._sizes, self._host_rows, k, v, m, self._causal), m),
        )

    def _trial(self, format: str, answer: Answer, m: int) -> Trial:
        sizes = self._sizes
        q, out = (rows[: sizes.heads * m].reshape(sizes.q_shape(m)) for rows in (self._rows, self._out_rows))

        def poison() -> None:
            for head, query in answer.places:
                out[0, head, query].copy_from(np.full(sizes.d, np.nan, np.float16))

        return Trial(
            function=vg.attention,
            arguments=lambda keys_and_values: (q, *keys_and_values),
            keywords={"causal": self._causal, "out": out},
            flops=sizes.flops(m, self._causal),
            bytes_moved=sizes.kv_bytes(format) + sizes.q_and_out_bytes(m),
            tolerance=tolerances.ATTENTION,
            poison=poison,
            error=partial(answer.error, lambda head, query: out[0, head, query].numpy()),
        )


ATTENTION = Workload(
    "attention",
    ("hq", "hkv", "lk", "d"),
    _GPU_DEFAULTS,
    _CPU_DEFAULTS,
    _footprint,
    partial(_Queries, causal=False),
    orderless_kernel="attention_coopmat",
    most_copies=lambda smallest_m: _LONG_PREFILL_COPIES if smallest_m >= _LONG_PREFILL else None,
)
CAUSAL_ATTENTION = replace(ATTENTION, name="causal_attention", prepare=partial(_Queries, causal=True))
