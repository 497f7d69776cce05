"""`moe_linear` over routings, formats, shapes and views."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._conformance.case import AUTO, Case, Route, generator
from vkgemm._conformance.expect import BF16, F16, F32, expect_close
from vkgemm._conformance.layouts import ALIGNED, LAYOUTS, Layout, Output, Shape, upload
from vkgemm._conformance.products import ROUTES, N, Weights, normal, tolerance, too_coarse, typical_weights
from vkgemm._conformance.routes import STRIDED_ROUTE, following
from vkgemm._oracle import reference, small

Rng = np.random.Generator

# Tokens and experts. A few pairs among many experts would share nothing, so no device sorts them.
_FEW, _MANY = (2, 64), (33, 6)


def _random(rng: Rng, shape: Shape, experts: int) -> NDArray[Any]:
    return rng.integers(experts, size=shape)


def _repeated(ids: list[int], rng: Rng, shape: Shape, experts: int) -> NDArray[Any]:
    return np.broadcast_to(ids, shape)


def _sparse(rng: Rng, shape: Shape, experts: int) -> NDArray[Any]:
    """Most experts get nothing. The chosen ones lie at both ends, and on both sides of each power of two."""
    edges = [edge + step for edge in (32, 256, 1024) for step in (-1, 0)]
    return rng.choice([0, experts - 1, *(edge for edge in edges if edge < experts)], shape)


def _partly_invalid(rng: Rng, shape: Shape, experts: int) -> NDArray[Any]:
    ids = _random(rng, shape, experts)
    ids[0] = -1, experts, -(2**31), 2**31 - 1
    ids[1::2, 1] = experts + 1
    return ids


def _tying_scores(rng: Rng, tokens: int, experts: int) -> NDArray[np.float32]:
    return rng.integers(-8, 8, (tokens, experts)).astype(np.float32)


class _Operands(NamedTuple):
    x: NDArray[Any]
    w: Weights
    ids: NDArray[np.int32]
    weights: NDArray[Any] | None
    further: dict[str, NDArray[Any]]
    expected: NDArray[Any]


@dataclass
class _Experts:
    """One call of `moe_linear`, described by how it differs from the usual one, whose pairs are sorted."""

    name: str
    format: str = "Q4_0"
    tokens: int = 33
    top: int = 4
    experts: int = 6
    n: int = N
    k: int = 256
    make_ids: Callable[[Rng, Shape, int], NDArray[Any]] = _random
    by_scores: bool = False  # the call is given scores, whose best are the ids
    x_for_each_pair: bool = False
    is_transposed: bool = False  # w is quantized along n, as in a backward pass
    x_dtype: np.dtype[Any] = F32
    weights: np.dtype[Any] | None = None
    bias: np.dtype[Any] | None = None
    has_residual: bool = False
    has_norm: bool = False
    gate_activation: str | None = None
    chosen: slice | None = None  # of the experts, once they are on the device
    x_layout: Layout = ALIGNED
    out_layout: Layout | None = ALIGNED  # None lets the library allocate the result
    splits: int | None = None
    large: bool = False
    rare: bool = False

    def __post_init__(self) -> None:
        self._tolerance = tolerance(self.format, self.x_dtype)
        self._lock = threading.Lock()
        self._operands: _Operands | None = None

    def cases(self) -> Iterator[Case]:
        for route in (Route("plain"), STRIDED_ROUTE, AUTO) if self.is_transposed else ROUTES:
            run, excuse = functools.partial(self._run, route), too_coarse(route, self._tolerance)
            yield Case("moe_linear", self.format, self.name, run, route, excuse, self.large, self.rare)

    def _shared_operands(self) -> _Operands:
        with self._lock:
            if self._operands is None:
                rng, pairs = generator(f"{self.format}/{self.name}"), (self.tokens, self.top)
                x = normal(rng, (*pairs[: 1 + self.x_for_each_pair], self.k)).astype(self.x_dtype)
                sides = (self.k, self.n) if self.is_transposed else (self.n, self.k)
                w = typical_weights(self.format, rng, (self.experts, *sides))
                chosen = w[self.chosen or slice(None)]
                chosen = (
                    vg.dequantize(chosen).swapaxes(1, 2)
                    if self.is_transposed and isinstance(chosen, vg.Quantized)
                    else chosen
                )
                ids = self.make_ids(rng, pairs, chosen.shape[0]).astype(np.int32)
                further, given = {}, x
                if self.by_scores:
                    further["scores"] = _tying_scores(rng, self.tokens, self.experts)
                    ids = np.argsort(-further["scores"], kind="stable")[:, : self.top].astype(np.int32)
                weights = None if self.weights is None else rng.uniform(0.1, 1, pairs).astype(self.weights)
                if weights is not None:
                    weights[(ids < 0) | (ids >= chosen.shape[0])] = np.nan  # as a router may leave a dropped pair's
                if self.bias is not None:
                    further["bias"] = (0.3 * normal(rng, chosen.shape[:2])).astype(self.bias)
                if self.has_residual:
                    further["residual"] = normal(rng, (self.tokens, self.n))
                if self.has_norm:
                    further["norm"] = normal(rng, (self.k,))
                    given = small.rms_norm(x, further["norm"])
                if self.gate_activation:
                    further["gate"] = (3 * normal(rng, x.shape)).astype(x.dtype)
                    given = small.swiglu(further["gate"], x, self.gate_activation)
                expected = reference.moe_linear(given, chosen, ids, weights, further.get("bias"))
                self._operands = _Operands(x, w, ids, weights, further, expected + further.get("residual", 0))
            return self._operands

    def _run(self, route: Route, device: vg.Device) -> float:
        host = self._shared_operands()
        out = Output(device, host.expected.shape, self.x_dtype, self.out_layout) if self.out_layout else None
        w = upload(device, host.w)
        w = w.mT if self.is_transposed else w
        further = {name: upload(device, each) for name, each in host.further.items()}
        with following(route, self.splits):
            result = vg.moe_linear(
                upload(device, host.x, self.x_layout),
                w[self.chosen] if self.chosen else w,
                further["scores"] if self.by_scores else vg.asarray(host.ids, device=device),
                top=self.top if self.by_scores else None,
                weights=None if host.weights is None else upload(device, host.weights),
                bias=further.get("bias"),
                residual=further.get("residual"),
                norm=further.get("norm"),
                gate=further.get("gate"),
                gate_activation=self.gate_activation or "silu",
                out=out.view if out else None,
                path=route.path,
            )
        return expect_close(out.read() if out else np.asarray(result), host.expected, self.x_dtype, self._tolerance)


def cases() -> Iterator[Case]:
    for group in (_large, _routings, _sorted_or_not, _transposed, _edges):
        for problem in group():
            yield from problem.cases()


def _large() -> Iterator[_Experts]:
    """Enough rows for each expert that the planner takes its big tiles, and then a model's single token."""
    yield _Experts("large", "Q4_K", tokens=1031, top=4, experts=16, n=771, k=1024, weights=F32, large=True)
    yield _Experts("large", "MXFP4", tokens=512, experts=32, n=512, k=2880, x_for_each_pair=True, large=True)
    yield _Experts("large-one-token", "Q4_K", tokens=1, top=8, experts=32, n=768, k=2048, large=True)
    one_token = functools.partial(_Experts, tokens=1, large=True)
    yield one_token("large-one-token-scores", "Q4_K", top=8, experts=200, n=96, k=2048, by_scores=True, has_norm=True)
    down = functools.partial(one_token, x_for_each_pair=True, weights=F32, has_residual=True, gate_activation="silu")
    for format, top, n, k in (("Q4_K", 8, 2048, 768), ("MXFP4", 4, 1443, 2880), ("BF16", 6, 2048, 352)):
        yield down("large-one-token-weighted", format, top=top, experts=12, n=n, k=k, bias=F32)
    yield down("large-four-tokens-weighted", "Q6_K", tokens=4, top=8, experts=128, n=2048, k=768)


def _routings() -> Iterator[_Experts]:
    yield _Experts("top8-t513", tokens=513, top=8, experts=16)
    yield _Experts("top8-t513-one-expert", tokens=513, top=8, experts=16, make_ids=functools.partial(_repeated, [5]))
    # The last has more experts than the routing pass counts at once. Each has enough pairs to be sorted.
    for experts in (60, 257, 512, 1100):
        yield _Experts(f"e{experts}-mostly-empty", tokens=experts + 1, experts=experts, k=32, make_ids=_sparse)
    yield _Experts("e1100-few-pairs", tokens=2, experts=1100, make_ids=_sparse)
    yield _Experts("one-expert", experts=1)


def _sorted_or_not() -> Iterator[_Experts]:
    for name, (tokens, experts) in (("few", _FEW), ("many", _MANY)):
        problem = functools.partial(_Experts, tokens=tokens, experts=experts)
        for format in ("Q4_0", "Q4_K", "MXFP4", "BF16"):
            yield problem(name, format)
        for format in ("INT2_G64", "INT4_G128", "INT8_G32_F32", "INT4_ROW"):
            yield problem(name, format, rare=True)
        yield problem(f"{name}-weighted", weights=F32)
        yield problem(f"{name}-x-for-each-pair", x_for_each_pair=True, out_layout=None)
        yield problem(f"{name}-x-for-each-pair-weighted", x_for_each_pair=True, weights=BF16)
        yield problem(f"{name}-scores", by_scores=True)
        yield problem(f"{name}-scores-split-weighted", by_scores=True, k=768, splits=2, weights=F32, rare=True)
        yield problem(f"{name}-repeated-ids", make_ids=functools.partial(_repeated, [3, 3, 3, 1]))
        yield problem(f"{name}-invalid-ids", make_ids=_partly_invalid)
        yield problem(f"{name}-invalid-ids-weighted", make_ids=_partly_invalid, weights=F32)
        yield problem(f"{name}-invalid-ids-split", k=768, make_ids=_partly_invalid, splits=2)
        yield problem(f"{name}-split-weighted", k=768, splits=2, weights=F32)
        yield problem(f"{name}-norm-bias", has_norm=True, bias=F32, make_ids=_partly_invalid)
        down = functools.partial(problem, x_for_each_pair=True, weights=F32, has_residual=True)
        yield down(f"{name}-gate-residual", gate_activation="silu")
        yield down(f"{name}-gate-bias-split", gate_activation="gelu_tanh", bias=F16, k=768, n=128, splits=2, rare=True)
        yield down(f"{name}-gate-bias", "F16", gate_activation="sigmoid", bias=BF16, n=8, rare=True)
        yield problem(f"{name}-slice-of-experts", experts=experts + 3, chosen=slice(2, -1))
        yield problem(f"{name}-slice-of-experts", "BF16", experts=experts + 3, chosen=slice(2, -1))


def _transposed() -> Iterator[_Experts]:
    problem = functools.partial(_Experts, is_transposed=True, n=256, k=70, rare=True)
    yield problem("transposed", "Q4_K", rare=False)
    yield problem("transposed-x-for-each-pair-weighted", "MXFP4", n=96, x_for_each_pair=True, weights=F32, x_dtype=BF16)
    yield problem("transposed-few", tokens=1, experts=64, x_dtype=F16)
    yield problem("transposed-invalid-ids-split", k=768, make_ids=_partly_invalid, splits=2, bias=F32)
    yield problem("transposed-slice-of-experts", "Q6_K", experts=9, chosen=slice(2, -1), has_norm=True)
    yield problem("transposed-scores-x-misaligned", by_scores=True, x_layout=LAYOUTS["misaligned"])
    yield problem("transposed-large", "Q4_K", tokens=1031, experts=16, n=1024, k=771, x_dtype=BF16, large=True)
    yield problem("transposed-large", "MXFP4", tokens=512, experts=8, n=2880, k=512, x_for_each_pair=True, large=True)


def _edges() -> Iterator[_Experts]:
    yield _Experts("n128-x-float16", n=128, x_dtype=F16)
    yield _Experts("many", "F32")
    yield _Experts("x-misaligned", x_layout=LAYOUTS["misaligned"])
    yield _Experts("out-transposed", out_layout=LAYOUTS["transposed"])
    for suffix, weights in (("", None), ("-weighted", F32)):
        yield _Experts(f"t0{suffix}", tokens=0, weights=weights)
        yield _Experts(f"top0{suffix}", top=0, weights=weights)
        yield _Experts(f"k0{suffix}", k=0, weights=weights)
    yield _Experts("n0", n=0)
