"""Calls at a device's real limits: past 32-bit offsets, one allocation, one axis of the grid and one submission."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._conformance.case import Case, Route, generator
from vkgemm._conformance.expect import F16, F32, expect, expect_close
from vkgemm._conformance.products import Linear, normal
from vkgemm._oracle import reference, tolerances
from vkgemm._plan.paths import PATHS, path_rejection
from vkgemm._plan.selection import restricted
from vkgemm._weights.formats import FORMATS
from vkgemm._weights.samples import random_weights

GIB = 1 << 30
_SAMPLES = 96
_REPEATS, _ROW = 11_000, 100_008
_one_at_a_time = threading.Lock()  # so that the cases need the memory of the largest, and not of all


def cases() -> Iterator[Case]:
    def case(format: str, name: str, size: float, run: Callable[[vg.Device], float], large: bool = True) -> Case:
        route = Route(obstacle=functools.partial(_lack_of_room, int(size * GIB)))
        return Case("limits", format, name, functools.partial(_alone, run), route, large=large)

    yield case("Q8_0", "weight-of-6-gib", 6.1, functools.partial(_tall_weights, "Q8_0", 372_000, 16384))
    yield case("F16", "output-of-5-gib", 5.1, _large_output)
    yield case("F32", "moments-past-4-gib", 5, _large_update)
    yield case("F32", "merge-past-4-gib", 5, _large_merge)
    yield case("F32", "transposed-mask-past-4-gib", 5, _large_mask)
    yield case("Q2_K", "last-of-257-experts", 1.4, _last_expert)
    yield case("Q6_K", "152064-rows", 0.5, functools.partial(_tall_weights, "Q6_K", 152_064, 4096), large=False)
    yield case("F16", "long-attention", 1, _long_attention)
    yield from Linear("n600000-k32", m=2, n=600_000, k=32, large=True).cases()


def tall_weights(format: str, rows: int, k: int) -> vg.Quantized:
    """Each row starts one block after the last in a pool, so rows all differ and the host holds few bytes."""
    block = FORMATS[format]
    pool = random_weights(format, (rows + k // block.block_weights, block.block_weights))
    assert isinstance(pool, vg.Quantized)
    windows = sliding_window_view(pool.blocks.reshape(-1), block.row_bytes(k))[:: block.gguf_bytes]
    return vg.Quantized(windows[:rows], format, k)


def _lack_of_room(size: int, device: vg.Device) -> str | None:
    if size > device.caps.max_array_size:
        return "the array is over this device's limit for one buffer"
    return "the device has too little memory" if 4 * size > device.caps.max_memory else None


def _alone(run: Callable[[vg.Device], float], device: vg.Device) -> float:
    with _one_at_a_time:
        return run(device)


def _spread(count: int) -> list[int]:
    return [(count - 1) * i // (_SAMPLES - 1) for i in range(_SAMPLES)]


def _paths(device: vg.Device) -> list[str | None]:
    usable = [path for path in PATHS if not path_rejection(path, device.caps)]
    return [None] if device.caps.kind == "cpu" else [None, *usable]


def _tall_weights(format: str, n: int, k: int, device: vg.Device) -> float:
    host, x, rows = tall_weights(format, n, k), normal(generator(format), (1, k)), _spread(n)
    w, expected = vg.asarray(host, device=device), reference.linear(x, host[rows])
    expect_close(vg.embedding(w, rows), vg.dequantize(host[rows], np.float64), F32, 1e-6)
    results = (vg.linear(x, w, path=path)[:, rows] for path in _paths(device))
    return max(expect_close(result, expected, F32, tolerances.PRODUCT) for result in results)


def _large_output(device: vg.Device) -> float:
    rng, m, n = generator("large output"), 20_500, 65_536
    x, w, rows = normal(rng, (m, 32)), normal(rng, (n, 32)).astype(F16), _spread(m)[::-8]
    expected, given, errors = reference.linear(x[rows], w), vg.asarray(x, device=device), []
    for path in (path for path in _paths(device) if path != "matvec"):
        y = vg.linear(given, w, path=path)
        vg.add(y, y, out=y)
        errors.append(expect_close(vg.embedding(y, rows), 2 * expected, F32, tolerances.PRODUCT))
        expect_close(y[-1].numpy(), 2 * expected[0], F32, tolerances.PRODUCT)
        del y
    return max(errors)


def _repeated(row: NDArray[Any], device: vg.Device) -> vg.Array:
    """Over 4 GiB of float32. The rows' length does not divide that, so an address that wrapped would show."""
    return vg.empty((_REPEATS, len(row)), device=device).copy_from(row)


def _both_ends(array: vg.Array) -> NDArray[Any]:
    return array[:: len(array) - 1].numpy()


def _large_update(device: vg.Device) -> float:
    rows = generator("large update").uniform(0.5, 1.5, (4, _ROW)).astype(F32)
    params, grads, m, v = (_repeated(row, device) for row in rows)
    vg.adamw_step(params, grads, m, v, step=1, lr=0.1, betas=(0.5, 0.5))
    moment = (rows[1] + rows[2].astype(np.float64)) / 2
    return expect_close(_both_ends(m), np.stack([moment] * 2), F32, 1e-6)


def _large_merge(device: vg.Device) -> float:
    a, b = normal(generator("large merge"), (2, _ROW))
    sums = vg.zeros(_REPEATS, device=device)
    merged, _ = vg.merge_attention(_repeated(a, device), sums, _repeated(b, device), sums)
    return expect_close(_both_ends(merged), np.stack([(a + b.astype(np.float64)) / 2] * 2), F32, 1e-5)


def _large_mask(device: vg.Device) -> float:
    """One query's mask is a column of a large array, whose last key outweighs the rest."""
    rng, mask = generator("large mask"), vg.zeros((_REPEATS, _ROW), device=device)
    mask[-1] = 30
    q, k, v = (normal(rng, (1, 1, length, 8)) for length in (1, _REPEATS, _REPEATS))
    expected, _ = reference.attention(q, k, v, mask=30.0 * (np.arange(_REPEATS) == _REPEATS - 1))
    return expect_close(vg.attention(q, k, v, mask=mask[:, 0]), expected, F32, tolerances.ATTENTION)


def _last_expert(device: vg.Device) -> float:
    """Its first weight is number 2^32."""
    flat, x = tall_weights("Q2_K", 257 * 4096, 4096), normal(generator("experts"), (40, 4096))
    w, expected = vg.asarray(flat, device=device).reshape(257, 4096, 4096), reference.linear(x, flat[-4096:])
    results = (vg.moe_linear(x[:t], w, np.full((t, 1), 256), path=path) for path in _paths(device) for t in (1, 40))
    return max(expect_close(y[:, 0], expected[: len(y)], F32, tolerances.PRODUCT) for y in results)


def _long_attention(device: vg.Device) -> float:
    """Long enough on the plain path to be submitted in parts."""
    rng, length, rows = generator("long attention"), 65_536, _spread(65_536)[::8]
    q, k, v = (normal(rng, (1, heads, length, 128)).astype(F16) for heads in (4, 1, 1))
    arrays = [vg.asarray(each, device=device) for each in (q, k, v)]
    plan = vg.explain(vg.attention, *arrays, path="plain")
    expect(any(dispatch.part_height for dispatch in plan._dispatches), "it would be submitted whole")
    assert plan._choice
    with restricted(candidate=plan._choice.candidate):  # the same kernel in one part, for a driver's cache to confuse
        vg.attention(arrays[0][:, :, :8], *arrays[1:])
    expected, _ = reference.attention(q[:, :, rows], k, v)
    return expect_close(vg.attention(*arrays, path="plain").numpy()[:, :, rows], expected, F16, tolerances.ATTENTION)
