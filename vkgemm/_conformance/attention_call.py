"""One call of `attention`, run on each route and held to the reference."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._conformance.case import Case, Route, generator
from vkgemm._conformance.expect import F16, FLOATS, expect_close, expect_log_sums
from vkgemm._conformance.layouts import ALIGNED, Layout, Output, Shape, upload
from vkgemm._conformance.products import Weights, normal, typical_weights
from vkgemm._conformance.routes import following, routes_of
from vkgemm._oracle import reference, tolerances
from vkgemm._plan.selection import restricted

Maker = Callable[[np.random.Generator, Shape], NDArray[Any]]

_MATRIX_PATHS = ("coopmat2", "coopmat")
ROUTES = routes_of("attention", (*_MATRIX_PATHS, "plain"))

# Head sizes, the GQA ratio, types, formats, masks, caps, ALiBi and splitting each cost a pipeline on each route, and
# the lengths may. So cases keep to these sizes unless a size is their point.
BATCH, HEADS, KV_HEADS, QUERIES, KEYS, D = 2, 6, 2, 37, 77, 64


def attend(route: Route, splits: int | None, *operands: Any, tallest_tile: bool = False, **options: Any) -> Any:
    """`attention` on a route, with the keys in so many parts. None leaves that to the planner."""
    options["path"] = route.path
    with following(route, splits and 1):
        if splits in (None, 1) and not tallest_tile:
            return vg.attention(*operands, **options)
        choice = vg.explain(vg.attention, *operands, **options)._choice
    assert choice
    candidate = max(choice.ranked, key=lambda each: each.tiling.tile_rows) if tallest_tile else choice.candidate
    # The planner offers only the splits that suit this device, so an unsplit candidate is altered.
    with restricted(candidate=candidate._replace(splits=splits or candidate.splits)):
        return vg.attention(*operands, **options)


@dataclass(frozen=True)
class _Operands:
    q: NDArray[Any]
    k: Weights
    v: Weights
    options: dict[str, Any]
    out: NDArray[Any]
    lse: NDArray[Any]


@dataclass
class Attention:
    """Described by how it differs from the usual call."""

    name: str
    options: Mapping[str, Any] = field(default_factory=dict)  # a `Maker` among them is given [b, hq, lq, lk]
    batch: int = BATCH
    heads: int = HEADS
    kv_heads: int = KV_HEADS
    queries: int = QUERIES
    keys: int = KEYS
    d: int = D
    dv: int | None = None
    is_latent: bool = False  # v is a view of the start of k
    q_dtype: np.dtype[Any] = F16
    k_format: str = "F16"
    v_format: str | None = None  # as the keys
    make_q: Maker = normal
    make_k: Maker = normal  # these two serve dense formats only
    make_v: Maker = normal
    q_layout: Layout = ALIGNED
    kv_layout: Layout = ALIGNED
    mask_layout: Layout = ALIGNED
    kv_view: Any = ...  # the part of k and v that the call is given
    out_layout: Layout | None = ALIGNED  # None lets the library allocate the result
    qk_precision: str = "float32"
    return_lse: bool = True
    splits: int | None = 1
    tallest_tile: bool = False
    large: bool = False
    rare: bool = False  # on the matrix paths, which are slow to compile

    def __post_init__(self) -> None:
        self._lock = threading.Lock()
        self._operands: _Operands | None = None

    def cases(self) -> Iterator[Case]:
        for route in ROUTES:
            run, rare = functools.partial(self._run, route), self.rare and route.path in _MATRIX_PATHS
            yield Case("attention", self.k_format, self.name, run, route, self._excuse(route), self.large, rare)

    def _excuse(self, route: Route) -> str | None:
        if self.d <= 256:
            return None
        return {
            "attention_direct": "no tile of this kernel holds such a head on this device",
            "attention_coopmat": "the device has too little shared memory for this head size",
        }.get(route.kernel or "")

    def _shared_operands(self) -> _Operands:
        """Made once for all the routes, since the reference costs more than the call."""
        with self._lock:
            if self._operands is None:
                rng, rows = generator(f"{self.k_format}/{self.name}"), (self.batch, self.heads, self.queries)
                options = {
                    name: value(rng, (*rows, self.keys)) if callable(value) else value
                    for name, value in self.options.items()
                }
                q = self.make_q(rng, (*rows, self.d)).astype(self.q_dtype)
                lengths = options.get("kv_lengths", ())
                k = self._cached(rng, self.k_format, self.make_k, self.d, lengths)
                v = self._cached(rng, self.v_format or self.k_format, self.make_v, self.dv or self.d, lengths)
                v = k[..., : self.dv] if self.is_latent else v
                expected = reference.attention(q, k[self.kv_view], v[self.kv_view], **options)
                self._operands = _Operands(q, k, v, options, *expected)
            return self._operands

    def _cached(self, rng: np.random.Generator, format: str, make: Maker, size: int, lengths: Any) -> Weights:
        shape = (self.batch, self.kv_heads, self.keys, size)
        if format not in FLOATS:
            return typical_weights(format, rng, shape, size=1)
        values = make(rng, shape).astype(FLOATS[format])
        for sequence, length in enumerate(lengths):
            values[sequence, :, length:] = np.nan
        return values

    def _run(self, route: Route, device: vg.Device) -> float:
        host = self._shared_operands()
        out = Output(device, host.out.shape, self.q_dtype, self.out_layout) if self.out_layout else None
        options = dict(host.options)
        if "mask" in options:
            options["mask"] = upload(device, options["mask"], self.mask_layout)
        q = upload(device, host.q, self.q_layout)
        k, v = (upload(device, values, self.kv_layout)[self.kv_view] for values in (host.k, host.v))
        v = k[..., : self.dv] if self.is_latent else v
        results = attend(
            route,
            self.splits,
            q,
            k,
            v,
            tallest_tile=self.tallest_tile,
            **options,
            qk_precision=self.qk_precision,
            return_lse=self.return_lse,
            out=out.view if out else None,
        )
        result, lse = results if self.return_lse else (results, None)
        error = expect_close(out.read() if out else result.numpy(), host.out, self.q_dtype, tolerances.ATTENTION)
        if lse is not None:
            expect_log_sums(lse.numpy(), host.lse, tolerances.ATTENTION)
        return error
