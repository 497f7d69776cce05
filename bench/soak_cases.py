"""The calls that `bench.soak` mixes. Each builder makes its inputs, and gives a case whose result never changes."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import vkgemm as vg
from vkgemm._weights.samples import random_weights

HEAD, EXPERTS, TOP = 64, 8, 2
LATE_STEP = 1_000_000  # AdamW's bias corrections are exactly 1 from here on, so every later step gives the same bits


class Case(NamedTuple):
    """`run` makes `calls` calls of vkgemm, and gives an Array or an ndarray."""

    run: Callable[[], Any]
    calls: int = 1


class Inputs:
    """Seeded arrays on one device. `width` is the side of a weight."""

    def __init__(self, device: vg.Device, width: int) -> None:
        self.device, self.width = device, width
        self.rng = np.random.default_rng(0)

    def put(self, data: Any) -> vg.Array:
        return vg.asarray(data, device=self.device)

    def normal(self, *shape: int, dtype: Any = np.float32) -> vg.Array:
        return self.put(self.rng.standard_normal(shape).astype(dtype))

    def weights(self, format: str, *batch: int) -> vg.Array:
        return self.put(random_weights(format, (*batch, self.width, self.width)))


def linear(format: str, m: int, on: Inputs) -> Case:
    return Case(partial(vg.linear, on.normal(m, on.width), on.weights(format)))


def matmul(on: Inputs) -> Case:
    return Case(partial(vg.matmul, on.normal(3, 17, 40), on.normal(40, 33)))


def experts(tokens: int, on: Inputs) -> Case:
    logits, x, w = on.normal(tokens, EXPERTS), on.normal(tokens, on.width), on.weights("Q4_0", EXPERTS)

    def run() -> Any:
        weights, ids = vg.topk_softmax(logits, TOP)
        return vg.moe_linear(x, w, ids, weights=weights)

    return Case(run, 2)


def prefill(on: Inputs) -> Case:
    q, k, v = (on.normal(1, heads, on.width // 8, HEAD, dtype=np.float16) for heads in (4, 2, 2))
    return Case(partial(vg.attention, q, k, v, causal=True))


def decode(on: Inputs) -> Case:
    cache = vg.KVCache(1, 2, on.width, HEAD, k_format="q8_0", device=on.device)
    q, new = on.normal(1, 4, 1, HEAD), on.normal(1, 2, on.width // 2, HEAD)

    def run() -> Any:
        cache.reset()
        cache.append(new, new)
        return vg.attention(q, cache.k, cache.v, kv_lengths=cache.lengths)

    return Case(run, 3)


def scaled_mm(dtype: Any, on: Inputs) -> Case:
    a, b = (on.put(on.rng.integers(-8, 8, (rows, on.width)).astype(dtype)) for rows in (16, on.width))
    return Case(partial(vg.scaled_mm, a, b, on.normal(16, 1), 0.5))


def small_operations(on: Inputs) -> Case:
    table, ids, gain = on.weights("Q8_0"), on.put([3, 1, 4, 1]), on.normal(on.width)

    def run() -> Any:
        x = vg.rms_norm(vg.embedding(table, ids), gain)
        return vg.add(vg.swiglu(vg.rope(x, ids), x), x)

    return Case(run, 5)


def argmax(on: Inputs) -> Case:
    return Case(partial(vg.argmax, on.normal(2, 5000)))


def adamw(on: Inputs) -> Case:
    start = on.put(on.rng.random((4, 4 * on.width)))
    state, steps = start.astype(np.float32), itertools.count(LATE_STEP)

    def run() -> Any:
        state.copy_from(start)
        vg.adamw_step(*state, step=next(steps), lr=1e-2)
        return state

    return Case(run, 2)


def upload(format: str, on: Inputs) -> Case:
    w = random_weights(format, (32, on.width))
    return Case(lambda: on.put(w))


def host_call(on: Inputs) -> Case:
    return Case(partial(vg.linear, on.rng.standard_normal((1, on.width), np.float32), on.weights("Q4_K")))


def graph(captures_each_time: bool, on: Inputs) -> Case:
    x, w = on.normal(1, on.width), on.weights("Q4_K")

    def capture() -> tuple[vg.Graph, vg.Array]:
        with on.device.capture() as captured:
            return captured, vg.add(vg.linear(vg.linear(x, w), w), x)

    kept = capture()

    def run() -> Any:
        captured, y = capture() if captures_each_time else kept
        captured.replay()
        return y

    return Case(run, 5 if captures_each_time else 1)


BUILDERS: dict[str, Callable[[Inputs], Case]] = {
    "linear Q4_K m=1": partial(linear, "Q4_K", 1),
    "linear Q4_K m=16": partial(linear, "Q4_K", 16),
    "linear Q6_K m=128": partial(linear, "Q6_K", 128),
    "linear F16 m=33": partial(linear, "F16", 33),
    "linear INT4_G128 m=4": partial(linear, "INT4_G128", 4),
    "matmul": matmul,
    "experts t=1": partial(experts, 1),
    "experts t=64": partial(experts, 64),
    "attention prefill": prefill,
    "attention decode": decode,
    "scaled_mm int8": partial(scaled_mm, np.int8),
    "scaled_mm float8": partial(scaled_mm, ml_dtypes.float8_e4m3fn),
    "small operations": small_operations,
    "argmax": argmax,
    "adamw_step": adamw,
    "upload F32": partial(upload, "F32"),
    "upload Q4_K": partial(upload, "Q4_K"),
    "host call": host_call,
    "capture": partial(graph, True),
    "replay": partial(graph, False),
}
