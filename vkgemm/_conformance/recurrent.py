"""The recurrent layers: the result and the new states, for plain, padded and ragged batches."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._conformance.case import AUTO, Case, Route, generator
from vkgemm._conformance.expect import BF16, F16, F32, FLOATS, expect, expect_close, expect_equal
from vkgemm._conformance.layouts import CONTIGUOUS, LAYOUTS, Layout, Output, upload
from vkgemm._conformance.small_call import placed
from vkgemm._oracle import recurrent as reference
from vkgemm._oracle import tolerances
from vkgemm._plan.paths import path_rejection
from vkgemm._plan.recurrent.delta_chunks import chunks_rejection

Arrays = dict[str, NDArray[Any]]
Operands = tuple[Arrays, Arrays, dict[str, object]]


def _chunks_obstacle(device: vg.Device) -> str | None:
    return path_rejection("coopmat", device.caps) or chunks_rejection(device.caps, 32, 64)


SHIFTED = Layout(lambda shape: (math.prod(shape) + 2,), lambda array, shape: array[1:-1].reshape(shape))
SCAN, CHUNKS = Route("plain"), Route("coopmat", None, _chunks_obstacle)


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
    state_layout: Layout = CONTIGUOUS
    route: Route = AUTO

    @abstractmethod
    def operands(self, rng: np.random.Generator, sequences: int) -> Operands:
        """Those with a value for each token, the other arrays, and the options."""

    def on_device(self, device: vg.Device, arrays: Arrays) -> dict[str, vg.Array]:
        return {name: placed(device, values, self.layout) for name, values in arrays.items()}

    def case(self, name: str, *, rare: bool = False, large: bool = False, **changes: Any) -> Case:
        call = replace(self, **changes)
        run = functools.partial(call.run, name)
        return Case(self.operation, call.format, name, run, call.route, rare=rare, large=large)

    def run(self, name: str, device: vg.Device) -> float:
        given = {key: each for key, each in (("lengths", self.lengths), ("offsets", self.offsets)) if each}
        clamped = {key: np.clip(each, 0, self.tokens) for key, each in given.items()}
        tokens, others, options = self.operands(generator(name), len(self.offsets) - 1 if self.offsets else self.batch)
        expected, *new_states = getattr(reference, self.operation)(**tokens, **others, **clamped, **options)
        is_real = self._real_tokens(clamped)
        for values in tokens.values():
            values[~is_real] = np.nan

        dtype = FLOATS[self.format]
        old_states = {key: others.pop(key) for key in ("conv_state", "state") if key in others}
        arrays = self.on_device(device, tokens | others)
        arrays |= {key: placed(device, np.array(each, np.int32), self.layout) for key, each in given.items()}
        states = {key: Output(device, old.shape, F32, self.state_layout, old) for key, old in old_states.items()}
        arrays |= {key: each.view for key, each in states.items()}
        options |= {"path": self.route.path} if self.route.path else {}
        out = Output(device, expected.shape, dtype, self.out, tokens[self.in_place] if self.in_place else np.nan)
        arrays |= {self.in_place: out.view} if self.in_place else {}
        result = getattr(vg, self.operation)(**arrays, **options, out=out.view)
        expect(result is out.view, "out was not returned")

        errors = [expect_close(_rows(out.read(), 2), _rows(expected, 2), dtype, tolerances.RECURRENCE)]
        for (key, old), new in zip(old_states.items(), new_states, strict=True):
            found, is_idle = states[key].read(), (new == old).all(axis=tuple(range(1, old.ndim)))
            expect_equal(found[is_idle], old[is_idle], f"the {key} of a sequence with no tokens")
            errors.append(expect_close(_rows(found, 2), _rows(new, 2), F32, tolerances.RECURRENCE))
        return max(errors)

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
    value_sizes: tuple[float, ...] = (1.0,)  # each token's v has one of these, and the state the first
    repeats_keys: bool = False
    mean: float = 0.0  # of q and k. Where one q . k makes a whole token, it must not cancel to nothing

    def operands(self, rng: np.random.Generator, sequences: int) -> Operands:
        (hk, hv), (dk, dv), outer = self.heads, self.sizes, (self.batch, self.tokens)
        q, k = (rng.standard_normal((2, *outer, hk, dk)) + self.mean) * (3 if self.normalize_qk else dk**-0.5)
        k[:, 3:4, 0] = 0  # only the epsilon keeps its norm finite
        k = k[:, :1] + k / 1000 if self.repeats_keys else k
        v = rng.standard_normal((*outer, hv, dv)) * rng.choice(self.value_sizes, (*outer, 1, 1))
        wide = {"q": q, "k": k, "v": v}
        g = rng.choice(self.log_decays, (*outer, hv)) * rng.uniform(0.5, 1.5, (*outer, hv))
        tokens = {name: values.astype(FLOATS[self.format]) for name, values in wide.items()}
        tokens |= {"g": g.astype(self.gates), "beta": rng.random((*outer, hv)).astype(self.gates)}
        state = (rng.standard_normal((sequences, hv, dk, dv)) * self.value_sizes[0]).astype(F32)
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

    def operands(self, rng: np.random.Generator, sequences: int) -> Operands:
        dtype = FLOATS[self.format]
        x = (rng.standard_normal((self.batch, self.tokens, self.channels)) * self.size).astype(dtype)
        others = {"weight": rng.standard_normal((self.channels, self.taps)).astype(dtype)}
        others["state"] = rng.standard_normal((sequences, self.channels, self.kept)).astype(F32)
        others |= {"bias": rng.standard_normal(self.channels).astype(dtype)} if self.has_bias else {}
        return {"x": x}, others, {"activation": self.activation}


@dataclass(frozen=True)
class _DeltaLayer(_Call):
    operation = "gated_delta_layer"
    heads: tuple[int, int] = (2, 4)
    sizes: tuple[int, int] = (32, 64)
    taps: int = 4
    kept: int = 4
    has_bias: bool = False
    transpose_heads: bool = True
    has_extreme_gates: bool = False

    def operands(self, rng: np.random.Generator, sequences: int) -> Operands:
        (hk, hv), (dk, dv), outer = self.heads, self.sizes, (self.batch, self.tokens)
        channels = 2 * hk * dk + hv * dv

        def normal(*shape: int, size: float = 1) -> NDArray[np.floating]:
            return np.asarray(rng.standard_normal(shape) * size).astype(FLOATS[self.format])

        tokens = {"x": normal(*outer, channels), "z": normal(*outer, hv, dv)}
        tokens |= {name: normal(*outer, hv, size=2) for name in "ab"}
        if self.has_extreme_gates:  # a head keeps all and writes nothing, or the other way round
            tokens |= dict.fromkeys("ab", normal(*outer, hv, size=100))
        others = {"conv_weight": normal(channels, self.taps), "norm_weight": normal(dv)}
        others |= {"rate": -np.exp(normal(hv)), "dt_bias": normal(hv)} | (
            {"conv_bias": normal(channels)} if self.has_bias else {}
        )
        others["conv_state"] = rng.standard_normal((sequences, channels, self.kept)).astype(F32)
        others["state"] = rng.standard_normal((sequences, hv, dk, dv)).astype(F32)
        return tokens, others, {"transpose_heads": self.transpose_heads, "eps": 1e-3}


@dataclass(frozen=True)
class _SelectiveScan(_Call):
    operation = "selective_scan"
    heads: int = 6
    groups: int = 2
    sizes: tuple[int, int] = (12, 32)  # p and n
    decays_each: bool = False
    is_bare: bool = False  # with no d, no bias and no softplus
    dt_limit: tuple[float, float] | None = None
    mean_dt: float = -2.0  # before the softplus

    def operands(self, rng: np.random.Generator, sequences: int) -> Operands:
        (size, n), outer = self.sizes, (self.batch, self.tokens)
        tokens = {"x": rng.standard_normal((*outer, self.heads, size))}
        tokens["dt"] = (
            rng.random((*outer, self.heads)) if self.is_bare else rng.normal(self.mean_dt, 2, (*outer, self.heads))
        )
        tokens |= {name: rng.standard_normal((*outer, self.groups, n)) for name in "bc"}
        others = {"a": -np.exp(rng.standard_normal((self.heads, n) if self.decays_each else self.heads))}
        others |= {} if self.is_bare else {name: rng.standard_normal(self.heads) for name in ("d", "dt_bias")}
        tokens, others = (
            {key: each.astype(FLOATS[self.format]) for key, each in some.items()} for some in (tokens, others)
        )
        # As large as what a token adds, so that neither hides an error in the other.
        state = rng.standard_normal((sequences, self.heads, size, n)) * np.exp(self.mean_dt)
        return (
            tokens,
            others | {"state": state.astype(F32)},
            {"dt_softplus": not self.is_bare, "dt_limit": self.dt_limit},
        )


def cases() -> Iterator[Case]:
    yield from _rule_cases()
    yield from _layer_cases()
    yield from _scan_cases()
    yield from _conv_cases()


def _rule_cases() -> Iterator[Case]:
    scan, chunks = _DeltaRule(route=SCAN), _DeltaRule(route=CHUNKS, sizes=(32, 64))
    yield from _batches(scan, "v")
    # Each kind of batch costs the chunks three slow pipelines.
    yield from (replace(each, rare=not each.name.startswith("ragged")) for each in _batches(chunks, "v"))
    for rule in (scan, replace(chunks, batch=1, tokens=70, offsets=(0, 700))):
        is_slow = rule.route is CHUNKS
        yield rule.case("raw-keys", normalize_qk=False, scale=-0.7, rare=is_slow)
        yield rule.case("forgets-at-once", log_decays=(-0.1, -200.0, -np.inf))
        yield rule.case("never-forgets", batch=1, tokens=700, log_decays=(0.0,))
        yield rule.case("slow-decay", batch=1, tokens=700, log_decays=(-1e-4,))
        yield rule.case("repeated-keys", repeats_keys=True)
        for name, sizes in {"tiny": (1e-20,), "huge": (1e20,), "uneven": (1.0, 1e-3, 1e3)}.items():
            yield rule.case(f"{name}-values", value_sizes=sizes, log_decays=(-0.1, -20.0), mean=1)
        yield rule.case("narrow-gates", format="F16", gates=BF16, rare=True)
        misaligned = LAYOUTS["misaligned"]
        yield rule.case("joined-misaligned", format="BF16", gates=F16, joined=True, layout=misaligned, rare=is_slow)
        layer = replace(rule, batch=1, sizes=(128, 128), joined=True, layout=LAYOUTS["aligned"])
        for format in FLOATS:
            yield layer.case("joined-128", format=format, heads=(1, 2), rare=is_slow or format != "F32")
    for dk, dv in ((1, 1), (7, 5), (20, 33), (64, 64), (96, 192), (256, 24), (512, 9)):
        yield scan.case(f"{dk}-by-{dv}", heads=(3, 3), sizes=(dk, dv), rare=dk not in (7, 256))
    for dk, dv in ((16, 32), (80, 32), (96, 192)):
        yield chunks.case(f"{dk}-by-{dv}", heads=(3, 3), sizes=(dk, dv), tokens=70, rare=True)
    whole = _DeltaRule(heads=(16, 32), sizes=(128, 128), joined=True, layout=LAYOUTS["aligned"])
    yield whole.case("whole-layer-token", batch=3, tokens=1, large=True)
    for route in (SCAN, CHUNKS):
        yield whole.case("whole-layer-prompt", batch=1, tokens=300, route=route, large=True)


def _layer_cases() -> Iterator[Case]:
    prompt = _DeltaLayer()
    token = replace(prompt, tokens=1)
    yield from (replace(each, rare=each.name not in ("1-tokens", "padded")) for each in _batches(prompt, "z"))
    yield token.case("token-extreme-gates", has_extreme_gates=True)
    yield token.case("token-with-bias", batch=3, lengths=(1, 0, 1), has_bias=True, transpose_heads=False, heads=(2, 6))
    yield token.case("token-misaligned-state", state_layout=SHIFTED, rare=True)
    for format in ("F16", "BF16"):
        yield token.case("token", format=format, rare=True)
    for name, layout in LAYOUTS.items():
        yield token.case(f"token-{name}-views", layout=layout, out=layout, rare=True)
    for taps, kept in ((1, 0), (4, 3), (2, 5)):
        yield token.case(f"token-{taps}-taps-{kept}-kept", taps=taps, kept=kept, rare=True)
    for dk, dv in ((1, 4), (7, 5), (20, 36), (128, 128), (96, 192), (256, 256)):
        yield token.case(f"token-{dk}-by-{dv}", heads=(2, 2 if dk < 96 else 4), sizes=(dk, dv), rare=dk != 20)
    yield prompt.case("with-bias", has_bias=True, transpose_heads=False, rare=True)
    yield prompt.case("ragged", batch=1, tokens=90, offsets=(2, 3, 60, 88), route=CHUNKS, rare=True)
    whole = replace(prompt, heads=(16, 48), sizes=(128, 128))
    yield whole.case("whole-layer-token", batch=9, tokens=1, large=True)
    yield whole.case("whole-layer-prompt", batch=1, tokens=300, large=True)


def _scan_cases() -> Iterator[Case]:
    scan = _SelectiveScan()
    yield from (replace(each, rare=each.rare or "views" in each.name) for each in _batches(scan, "x"))
    yield scan.case("small-steps", batch=1, tokens=700, mean_dt=-9)
    yield scan.case("large-steps", mean_dt=30)
    yield scan.case("bare", is_bare=True, dt_limit=(0.25, np.inf))
    yield scan.case("limited", dt_limit=(0.05, 0.2), rare=True)
    yield scan.case("misaligned-state", state_layout=SHIFTED, rare=True)
    each = replace(scan, heads=70, groups=1, sizes=(1, 16), decays_each=True)
    yield each.case("decays-each", lengths=(21, 9))
    yield each.case("decays-each", format="BF16", sizes=(3, 7), groups=2, rare=True)
    for size, n in ((1, 1), (5, 7), (64, 128), (80, 256), (3, 512)):
        yield scan.case(f"{size}-by-{n}", heads=2, sizes=(size, n), rare=n != 7)
    for name, tokens in (("token", 1), ("prompt", 300)):
        yield scan.case(f"whole-layer-{name}", tokens=tokens, heads=64, groups=8, sizes=(64, 128), large=True)
        yield each.case(f"whole-layer-decays-each-{name}", tokens=tokens, heads=5120, large=True)


def _conv_cases() -> Iterator[Case]:
    conv = _Conv()
    yield from _batches(conv, "x")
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
