"""Measures the most that a device can do, with kernels that only read or only multiply."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

import vkgemm as vg
from vkgemm._bench.pacing import Pacer
from vkgemm._bench.results import Ceilings
from vkgemm._bench.runner import copies_to_rotate
from vkgemm._engine.launch import Request, launch, prepare
from vkgemm._engine.timing import measure
from vkgemm._plan.kernel import plan_kernel
from vkgemm._plan.paths import path_rejection
from vkgemm._plan.rates import rates_of

WANTED_WORD = 0x2545F491  # the read kernel reports it if it meets it
_THREADS = 128  # every device allows this many
_LOADS = (2, 4, 8)  # the best depends on the device and the size, so each is tried
_READ_SIZES = tuple(1 << power for power in (14, 19, 21, 23, 24, 25, 26, 27, 28))
_GPU_POOL_BYTES, _CPU_POOL_BYTES = 1 << 29, 1 << 22
_GPU_TURNS, _CPU_TURNS = 1024, 64
_GROUPS_FOR_EACH_UNIT = 16
_MATRIX_PRODUCTS, _FLOAT_PRODUCTS = 8, 128  # in one turn of each kernel's loop


@dataclass(frozen=True)
class Arithmetic:
    """One dispatch that does `flops` operations on ones, and leaves their results in `sums`."""

    run: Callable[[], None]
    flops: int
    sums: vg.Array


def prepare_ceilings(device: vg.Device) -> Callable[[], Ceilings]:
    """Compile and allocate now, and give the function that measures."""
    caps = device.caps
    is_gpu = caps.kind != "cpu"
    pool = _random_words(
        device, min(_GPU_POOL_BYTES if is_gpu else _CPU_POOL_BYTES, caps.max_memory // 4, caps.max_allocation_size)
    )
    found = vg.zeros(1, np.int32, device=device)
    sizes = [size for size in _READ_SIZES if size <= max(pool.nbytes // 2, _READ_SIZES[0])]
    readers = {size: [reader(pool, found, size, loads) for loads in _LOADS] for size in sizes}
    turns = _GPU_TURNS if is_gpu else _CPU_TURNS
    floats = float_arithmetic(device, turns)
    matrices = None if path_rejection("coopmat", caps) else matrix_arithmetic(device, turns)
    device.synchronize()
    pacer = Pacer(is_gpu)

    def time_us(call: Callable[[int], None], repeats: int = 1) -> float:
        measured = pacer.time_us(lambda warmup_s: measure(device, call, min_repeats=repeats, warmup_s=warmup_s))
        return max(measured, 0.001)  # a coarse timestamp clock can read zero

    def read_us(size: int) -> float:
        parts = min(pool.nbytes // size, copies_to_rotate(size, caps.max_memory)) if is_gpu else 1
        return round(min(time_us(partial(_read_part, read, size, parts), parts) for read in readers[size]), 3)

    def tflops(work: Arithmetic) -> float:
        return float(f"{work.flops / time_us(lambda _: work.run()) / 1e6:.5g}")

    return lambda: Ceilings(
        sizes, [read_us(size) for size in sizes], tflops(floats), tflops(matrices) if matrices else None
    )


def reader(words: vg.Array, found: vg.Array, size: int, loads: int) -> Callable[[int], None]:
    """What reads `size` bytes of `words`, from a given byte on."""
    groups = size // (16 * loads * _THREADS)
    return _kernel("ceiling_read", groups, {"LOADS": loads}, {"wanted": WANTED_WORD}, data=words, found=found)


def float_arithmetic(device: vg.Device, turns: int) -> Arithmetic:
    groups = _GROUPS_FOR_EACH_UNIT * rates_of(device.caps).units
    operands = vg.asarray(np.ones(9 * 4, np.float32), device=device)
    sums = vg.empty(groups * _THREADS, np.float32, device=device)
    run = _kernel("ceiling_float", groups, {}, {"turns": turns}, operands=operands, sums=sums)
    return Arithmetic(partial(run, 0), 2 * _FLOAT_PRODUCTS * turns * groups * _THREADS, sums)


def matrix_arithmetic(device: vg.Device, turns: int) -> Arithmetic:
    caps = device.caps
    shapes = [shape[:3] for shape in caps.matrix_shapes if (shape.operands, shape.sums) == ("F16", "F32")]
    m, n, k = max(shapes, key=lambda shape: shape[0] * shape[1] * shape[2])
    groups = _GROUPS_FOR_EACH_UNIT * rates_of(caps).units
    subgroups = groups * _THREADS // caps.subgroup_size
    operands = vg.asarray(np.ones(4 * m * k + 2 * k * n, np.float16), device=device)
    sums = vg.empty(subgroups * m * n, np.float32, device=device)
    constants = {"SHAPE_M": m, "SHAPE_N": n, "SHAPE_K": k}
    run = _kernel("ceiling_matrix", groups, constants, {"turns": turns}, operands=operands, sums=sums)
    return Arithmetic(partial(run, 0), 2 * m * n * k * _MATRIX_PRODUCTS * turns * subgroups, sums)


def _read_part(read: Callable[[int], None], size: int, parts: int, index: int) -> None:
    read(index % parts * size)


def _random_words(device: vg.Device, most_bytes: int) -> vg.Array:
    """Random, because some GPUs compress memory."""
    row = np.random.default_rng(0).integers(0, 1 << 31, _READ_SIZES[0] // 4, np.int32)
    return vg.empty((max(most_bytes // row.nbytes, 1), len(row)), np.int32, device=device).copy_from(row)


def _kernel(
    module: str, groups: int, constants: Mapping[str, int], numbers: Mapping[str, int], **arrays: vg.Array
) -> Callable[[int], None]:
    """What runs the module, given a byte offset into the first of its two arrays."""
    (source, target), values = arrays.values(), (*numbers.items(), ("groups", groups))
    request = Request(plan_kernel, (module, _THREADS, groups, tuple(arrays), tuple(constants.items()), values))
    prepare(source.device, request)
    words = source.reshape(-1)

    def run(offset: int) -> None:
        launch(source.device, request, (words[offset // source.dtype.itemsize :], target))

    return run
