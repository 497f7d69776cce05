"""`gated_delta_rule` and `causal_conv`: the result and the new state, for plain, padded and ragged batches."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._conformance.case import Case, generator
from vkgemm._conformance.expect import BF16, F16, F32, FLOATS, expect, expect_close, expect_equal
from vkgemm._conformance.layouts import CONTIGUOUS, LAYOUTS, Layout, Output, upload
from vkgemm._conformance.small_call import placed
from vkgemm._oracle import recurrent as reference
from vkgemm._oracle import tolerances

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class _Call(ABC):
    operation: ClassVar[str]
    batch: int = 2
    tokens: int = 21
    format: str = "F32"
    layout: Layout = CONTIGUOUS
    out: Layout = CONTIGUOUS
    in_place: str | None = None  # the operand that is `out` too
    lengths: tuple[int, ...] | None = None
    offsets: tuple[int, ...] | None = None

    @abstractmethod
    def operands(self, rng: np.random.Generator, sequences: int) -> tuple[Arrays, Arrays, dict[str, Any]]:
        """Those with a value for each token, the other arrays, and the options."""

    def on_device(self, device: vg.Device, arrays: Arrays) -> dict[str, vg.Array]:
        return {name: placed(device, values, self.layout) for name, values in arrays.items()}

    def case(self, name: str, *, rare: bool = False, large: bool = False, **changes: Any) -> Case:
        call = replace(self, **changes)
        return Case(self.operation, call.format, name, functools.partial(call.run, name), rare=rare, large=large)

    def run(self, name: str, device: vg.Device) -> float:
        given = {key: each for key, each in (("lengths", self.lengths), ("offsets", self.offsets)) if each}
        clamped = {key: np.clip(each, 0, self.tokens) for key, each in given.items()}
        tokens, others, options = self.operands(generator(name), len(self.offsets) - 1 if self.offsets else self.batch)
        expected, new_state = getattr(reference, self.operation)(**tokens, **others, **clamped, **options)
        is_real = self._real_tokens(clamped)
        for values in tokens.values():
            values[~is_real] = np.nan

        dtype, old_state = FLOATS[self.format], others.pop("state")
        arrays = self.on_device(device, tokens | others)
        arrays |= {key: placed(device, np.array(each, np.int32), self.layout) for key, each in given.items()}
        state = Output(device, old_state.shape, F32, CONTIGUOUS, old_state)
        out = Output(device, expected.shape, dtype, self.out, tokens[self.in_place] if self.in_place else np.nan)
        arrays |= {self.in_place: out.view} if self.in_place else {}
        result = getattr(vg, self.operation)(**arrays, state=state.view, **options, out=out.view)
        expect(result is out.view, "out was not returned")

        is_idle = (new_state == old_state).all(axis=tuple(range(1, old_state.ndim)))
        expect_equal(state.read()[is_idle], old_state[is_idle], "the state of a sequence with no tokens")
        return max(
            expect_close(_rows(out.read(), 2), _rows(expected, 2), dtype, tolerances.RECURRENCE),
            expect_close(_rows(state.read(), 2), _rows(new_state, 2), F32, tolerances.RECURRENCE),
        )

    def _real_tokens(self, counts: Arrays) -> NDArray[np.bool_]:
        token = np.broadcast_to(np.arange(self.tokens), (self.batch, self.tokens))
        if "offsets" in counts:
            return np.asarray((counts["offsets"][0] <= token) & (token < counts["offsets"][-1]))
        return token < counts.get("lengths", np.array([self.tokens]))[:, None]


def _rows(values: NDArray[Any], outer: int) -> NDArray[Any]:
    return values.reshape(*values.shape[:outer], int(np.prod(values.shape[outer:])))


@dataclass(frozen=True)
class _DeltaRule(_Call):
    operation = "gated_delta_rule"
    heads: tuple[int, int] = (2, 4)
    sizes: tuple[int, int] = (32, 40)
    normalize_qk: bool = True
    scale: float | None = None
    log_decays: tuple[float, ...] = (-1e-3, -0.05, -0.3, -2.0)
    gates: np.dtype[Any] = F32
    joined: bool = False  # q, k and v are views into one array, as a model has them

    def operands(self, rng: np.random.Generator, sequences: int) -> tuple[Arrays, Arrays, dict[str, Any]]:
        (hk, hv), (dk, dv), outer = self.heads, self.sizes, (self.batch, self.tokens)
        q, k = rng.standard_normal((2, *outer, hk, dk)) * (3 if self.normalize_qk else dk**-0.5)
        k[:, 3:4, 0] = 0  # only the epsilon keeps its norm finite
        wide = {"q": q, "k": k, "v": rng.standard_normal((*outer, hv, dv))}
        g = rng.choice(self.log_decays, (*outer, hv)) * rng.uniform(0.5, 1.5, (*outer, hv))
        tokens = {name: values.astype(FLOATS[self.format]) for name, values in wide.items()}
        tokens |= {"g": g.astype(self.gates), "beta": rng.random((*outer, hv)).astype(self.gates)}
        state = rng.standard_normal((sequences, hv, dk, dv)).astype(F32)
        return tokens, {"state": state}, {"normalize_qk": self.normalize_qk, "scale": self.scale}

    def on_device(self, device: vg.Device, arrays: Arrays) -> dict[str, vg.Array]:
        views = super().on_device(device, arrays)
        if self.joined:
            rest = upload(device, np.concatenate([_rows(arrays[name], 2) for name in "qkv"], -1), self.layout)
            for name in "qkv":
                width = arrays[name][0, 0].size
                views[name], rest = rest[..., :width].reshape(arrays[name].shape), rest[..., width:]
        return views


@dataclass(frozen=True)
class _Conv(_Call):
    operation = "causal_conv"
    channels: int = 150
    taps: int = 4
    kept: int = 4
    has_bias: bool = True
    activation: str | None = "silu"
    size: float = 1.0

    def operands(self, rng: np.random.Generator, sequences: int) -> tuple[Arrays, Arrays, dict[str, Any]]:
        dtype = FLOATS[self.format]
        x = (rng.standard_normal((self.batch, self.tokens, self.channels)) * self.size).astype(dtype)
        others = {"weight": rng.standard_normal((self.channels, self.taps)).astype(dtype)}
        others["state"] = rng.standard_normal((sequences, self.channels, self.kept)).astype(F32)
        others |= {"bias": rng.standard_normal(self.channels).astype(dtype)} if self.has_bias else {}
        return {"x": x}, others, {"activation": self.activation}


def cases() -> Iterator[Case]:
    rule, conv = _DeltaRule(), _Conv()
    yield from _batches(rule, "v")
    yield from _batches(conv, "x")

    yield rule.case("raw-keys", normalize_qk=False, scale=-0.7)
    yield rule.case("forgets-at-once", log_decays=(-0.1, -200.0, -np.inf))
    yield rule.case("never-forgets", batch=1, tokens=700, log_decays=(0.0,))
    yield rule.case("slow-decay", batch=1, tokens=700, log_decays=(-1e-4,))
    yield rule.case("narrow-gates", format="F16", gates=BF16, rare=True)
    yield rule.case("joined-misaligned", format="BF16", gates=F16, joined=True, layout=LAYOUTS["misaligned"])
    for dk, dv in ((1, 1), (7, 5), (20, 33), (64, 64), (96, 192), (256, 24), (512, 9)):
        yield rule.case(f"{dk}-by-{dv}", heads=(3, 3), sizes=(dk, dv), rare=dk not in (7, 256))
    layer = replace(rule, batch=1, sizes=(128, 128), joined=True, layout=LAYOUTS["aligned"])
    for format in FLOATS:
        yield layer.case("joined-128", format=format, heads=(1, 2), rare=format != "F32")
    yield layer.case("whole-layer-token", heads=(16, 32), batch=3, tokens=1, large=True)
    yield layer.case("whole-layer-prompt", heads=(16, 32), tokens=300, large=True)

    yield conv.case("bare", has_bias=False, activation=None)
    yield conv.case("past-exp", size=1e4)
    padded = replace(conv, batch=4, tokens=70, lengths=(70, 2, 9, 13))
    for taps, kept in ((1, 0), (1, 2), (2, 1), (3, 3), (4, 3), (4, 11), (12, 11), (65, 64)):
        yield padded.case(f"{taps}-taps-{kept}-kept", taps=taps, kept=kept, rare=taps not in (1, 12))
    yield conv.case("whole-layer", channels=8192, batch=1, tokens=300, large=True)


def _batches(call: _Call, like_result: str) -> Iterator[Case]:
    for tokens in (0, 1, 2, 3, 8, 9, 64):
        yield call.case(f"{tokens}-tokens", tokens=tokens)
    yield call.case("no-rows", batch=0)
    yield call.case("padded", batch=6, lengths=(21, 0, 1, 2, 8, 17))
    yield call.case("padded-token", batch=3, tokens=1, lengths=(1, 0, 1))
    yield call.case("lengths-out-of-range", batch=4, lengths=(-1, 22, 2**31 - 1, -(2**31)))
    yield call.case("ragged", batch=1, tokens=90, offsets=(0, 1, 1, 3, 60, 61, 70, 90))
    yield call.case("ragged-with-margins", batch=1, tokens=40, offsets=(5, 6, 23, 23))
    yield call.case("ragged-mostly-one", batch=1, tokens=400, offsets=(*range(20), 399))
    yield call.case("offsets-out-of-range", batch=1, offsets=(-(2**31), -1, 4, 22, 2**31 - 1))
    yield call.case("long-ragged", batch=1, tokens=9000, offsets=(2, 4090, 4100, 8192, 8200), rare=True)
    yield call.case("long-padded", tokens=4200, lengths=(4199, 5), rare=True)
    yield call.case("in-place", in_place=like_result)
    for format in ("F16", "BF16"):
        yield call.case("plain", format=format, rare=format == "BF16")
    for name, layout in LAYOUTS.items():
        yield call.case(f"{name}-views", layout=layout, out=layout, lengths=(21, 10), rare=name != "transposed")
