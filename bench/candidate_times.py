"""Times the plausible candidates of many problems, as data for bench/fit_cost_model.py."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import vkgemm as vg
from vkgemm._bench.pacing import WAKING_WARMUP_S, WARMUP_S
from vkgemm._core.caps import Caps
from vkgemm._engine.launch import Request, launch, prepare
from vkgemm._engine.timing import Stopwatch
from vkgemm._ops.call import Call, describe
from vkgemm._plan.attention import problem as attention
from vkgemm._plan.attention.choice import ATTENTION
from vkgemm._plan.matmul import problem as matmul
from vkgemm._plan.matmul.choice import PRODUCTS
from vkgemm._plan.paths import PATHS, path_rejection
from vkgemm._plan.selection import Family
from vkgemm._weights.samples import random_weights

FORMAT_VERSION = 1
BATCHES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 2048)
FEW_BATCHES = (1, 4, 16, 64, 256, 1024)
# Activations, weights, n and k. "bytes" are float32 activations with accumulate="int32".
FITTED_LAYERS = (
    *(("F32", format, 4096, 14336) for format in ("Q4_0", "Q4_K", "Q6_K", "Q8_0", "F16")),
    *(("F32", format, n, 4096) for format in ("Q4_K", "F16") for n in (1024, 4096, 14336)),
    *(("F32", "Q8_0", n, 576) for n in (1536, 49152)),
    ("F32", "Q4_K", 576, 1536),
    ("F32", "Q4_K", 5120, 13824),
    ("F32", "Q4_K", 28672, 4096),
    ("bytes", "Q4_K", 4096, 14336),
    *(("I8", format, n, k) for format in ("I8", "INT2_ROW") for n, k in ((4096, 14336), (1024, 4096))),
)
HELD_OUT_LAYERS = (
    ("F32", "Q4_K", 6144, 4096),
    ("F32", "Q5_K", 3584, 18944),
    ("F32", "Q4_0", 2048, 8192),
    ("F32", "MXFP4", 2880, 2880),
    ("F32", "BF16", 3072, 1024),
    ("I8", "I8", 8192, 2048),
)
# Products of `matmul`, with operands in any order.
_half, _single = (partial(matmul.Problem, x_type=each, w_type=each) for each in ("F16", "F32"))
FITTED_PRODUCTS = (
    *(_half(4096, 4096, 4096, x_across=x, w_across=w) for x, w in ((False, False), (False, True), (True, True))),
    *(_half(m, n, k) for m, n, k in ((4096, 3072, 768), (512, 768, 768), (2048, 16, 4096))),
    *(_half(m, n, k, w_across=True) for m, n, k in ((1024, 1024, 1024), (32, 4096, 4096))),
    _half(16, 4096, 2048, x_across=True, w_across=True),
    _half(512, 512, 64, batches=96),
    _half(512, 64, 512, batches=96, w_across=True),
    *(matmul.Problem(m, 14336, 4096, "F16", "Q4_K", w_transposed=True) for m in (32, 512)),
    matmul.Problem(512, 4096, 14336, "F32", "BF16"),
    *(_single(m, n, k) for m, n, k in ((4096, 4096, 4096), (1024, 1024, 1024), (128, 4096, 4096), (16, 4096, 4096))),
)
HELD_OUT_PRODUCTS = (
    _half(2048, 1280, 5120, w_across=True),
    _half(768, 3072, 4096, x_across=True, w_across=True),
    _half(1024, 1024, 128, batches=32),
    _single(2048, 768, 3072),
)
# The KV format, KV heads, query heads for each, d, and keys.
FITTED_CACHES = (
    ("F16", 8, 4, 128, 4096),
    ("F16", 8, 4, 128, 32768),
    ("Q8_0", 8, 4, 128, 8192),
    ("F16", 8, 4, 64, 4096),
)
HELD_OUT_CACHES = (("F16", 4, 8, 128, 1024), ("Q4_0", 8, 2, 64, 16384))
WORTHWHILE_ROWS = {"matvec": range(17), "packed": range(4, 1 << 20), "plain": range(4, 1 << 20)}
QUERIES = (1, 4, 32, 512, 4096)
PLAUSIBLE, MOST_PLAUSIBLE = 1.7, 12  # times the best estimate on the same kernel, and how many of those
PLAUSIBLE_US, FEWEST_PLAUSIBLE = 3000.0, 4  # of slow ones, only as many are timed as take this long together
ROTATED_BYTES, SAMPLE_US, UNCACHED_US = 160e6, 150.0, 200.0
SAMPLES, LAYERS_AT_ONCE = 3, 8

Problem = matmul.Problem | attention.Problem


class Case(NamedTuple):
    problem: Problem
    is_held_out: bool
    times: dict[str, float]  # microseconds, by the candidate's repr


def family_of(problem: Problem) -> Family:
    return PRODUCTS if isinstance(problem, matmul.Problem) else ATTENTION


def by_kernel(problem: Problem, caps: Caps) -> dict[str, list[Any]]:
    family, groups = family_of(problem), defaultdict(list)
    for path in PATHS:
        is_hopeless = isinstance(problem, matmul.Problem) and problem.m not in WORTHWHILE_ROWS.get(path, [problem.m])
        if not (path_rejection(path, caps) or family.rejection(problem, caps, path) or is_hopeless):
            for candidate in family.candidates(problem, caps, path):
                groups[candidate.kernel].append(candidate)
    return {"matmul_bytes": groups["matmul_bytes"]} if "matmul_bytes" in groups else groups


def read(path: Path) -> tuple[Caps, list[Case]]:
    record = json.loads(path.read_bytes())
    if record["format_version"] > FORMAT_VERSION:
        raise ValueError(f"a newer vkgemm wrote {path}")
    kinds = {"product": matmul.Problem, "attention": attention.Problem}
    cases = [
        Case(kinds[kind](*fields), is_held_out, {record["candidates"][index]: time for index, time in times})
        for kind, fields, is_held_out, times in record["cases"]
    ]
    return Caps.from_json(record["caps"]), cases


def write(path: Path, caps: Caps, cases: list[Case]) -> None:
    numbers = {name: i for i, name in enumerate(sorted({name for case in cases for name in case.times}))}
    rows = [
        [
            "product" if family_of(problem) is PRODUCTS else "attention",
            problem,
            is_held_out,
            [(numbers[name], time) for name, time in times.items()],
        ]
        for problem, is_held_out, times in cases
    ]
    names, lines = (",\n".join(json.dumps(row, separators=(",", ":")) for row in each) for each in (numbers, rows))
    header = f'"format_version": {FORMAT_VERSION},\n"caps": {json.dumps(caps.to_json())}'
    path.write_text(f'{{{header},\n"candidates": [\n{names}\n],\n"cases": [\n{lines}\n]}}\n', encoding="utf-8")


def measure_all(device: vg.Device, kernels: str, earlier: list[Case]) -> Iterator[list[Case]]:
    """The cases of each layer or cache in turn. Kernels whose names do not match keep their earlier times."""
    known = {case.problem: case.times for case in earlier}
    makers = [partial(_products, device, layer) for layer in FITTED_LAYERS + HELD_OUT_LAYERS]
    makers += [partial(_ordered_product, device, problem) for problem in FITTED_PRODUCTS + HELD_OUT_PRODUCTS]
    makers += [partial(_attentions, device, cache) for cache in FITTED_CACHES + HELD_OUT_CACHES]

    def start(make: Callable[[], Iterator[_Subject]]) -> tuple[list[Case], list[_Job]]:
        subjects, jobs = list(make()), []
        for subject in subjects:
            times = known.get(subject.case.problem, {})
            for kernel, group in by_kernel(subject.case.problem, device.caps).items():
                if re.search(kernels, kernel):
                    for candidate, estimate_us in _plausible(subject.case.problem, device.caps, group):
                        request = subject.calls[0].request
                        request = request._replace(restriction=(("candidate", candidate),), on_trial=True)
                        jobs.append(_Job(subject, repr(candidate), request, estimate_us))
                else:
                    subject.case.times.update({repr(each): times[repr(each)] for each in group if repr(each) in times})
        list(compilers.map(lambda job: prepare(device, job.request), jobs))
        return [subject.case for subject in subjects], jobs

    with ThreadPoolExecutor() as compilers, ThreadPoolExecutor(LAYERS_AT_ONCE) as starters, Stopwatch(device) as watch:
        for first in range(0, len(makers), LAYERS_AT_ONCE):
            warmup_s = WAKING_WARMUP_S
            for cases, jobs in list(starters.map(start, makers[first : first + LAYERS_AT_ONCE])):
                for index, job in enumerate(jobs):
                    job.subject.case.times[job.name] = _time_us(device, watch, job, 0 if index else warmup_s)
                warmup_s = WARMUP_S
                yield cases


class _Subject(NamedTuple):
    case: Case
    calls: list[Call]  # each on its own copy of the largest operand


class _Job(NamedTuple):
    subject: _Subject
    name: str
    request: Request
    estimate_us: float


def _time_us(device: vg.Device, watch: Stopwatch, job: _Job, warmup_s: float) -> float:
    calls = job.subject.calls[: 1 if job.estimate_us > UNCACHED_US else None]
    repeats = len(calls) * max(round(SAMPLE_US / job.estimate_us / len(calls)), 1)
    time = watch.time_us(
        lambda i: launch(device, job.request, calls[i % len(calls)].inputs), repeats, SAMPLES, warmup_s
    )
    return float(f"{time:.4g}")


def _plausible(problem: Problem, caps: Caps, group: list[Any]) -> list[tuple[Any, float]]:
    estimate = partial(family_of(problem).estimate_us, problem, caps)
    ranked = sorted(((candidate, estimate(candidate)) for candidate in group), key=lambda pair: pair[1])
    count = max(min(int(PLAUSIBLE_US / ranked[0][1]), MOST_PLAUSIBLE, len(group) // 5), FEWEST_PLAUSIBLE)
    return [pair for pair in ranked if pair[1] < PLAUSIBLE * ranked[0][1]][:count]


def _rotation(device: vg.Device, format: str, shape: tuple[int, ...]) -> list[vg.Array]:
    host = (
        np.random.default_rng(0).integers(-128, 128, shape, np.int8)
        if format == "I8"
        else random_weights(format, shape)
    )
    return [vg.asarray(host, device=device) for _ in range(min(int(ROTATED_BYTES // host.nbytes) + 2, 48))]


def _products(device: vg.Device, layer: tuple[str, str, int, int]) -> Iterator[_Subject]:
    (x_type, format, n, k), is_held_out = layer, layer in HELD_OUT_LAYERS
    weights, rows = (
        _rotation(device, format, (n, k)),
        np.random.default_rng(0).standard_normal((max(BATCHES), k), np.float32),
    )
    x = vg.asarray(30 * rows, np.int8 if x_type == "I8" else np.float32, device=device)

    def call(m: int, w: vg.Array) -> Call:
        if x_type == "I8":
            return describe("measure", vg.scaled_mm, (x[:m], w, 1.0, 1.0), {})
        return describe("measure", vg.linear, (x[:m], w), {"accumulate": "int32" if x_type == "bytes" else "float32"})

    for m in FEW_BATCHES if is_held_out else BATCHES:
        problem = matmul.Problem(m, n, k, x_type.replace("bytes", "F32"), format, byte_products=x_type == "bytes")
        yield _Subject(Case(problem, is_held_out, {}), [call(m, w) for w in weights])


def _ordered_product(device: vg.Device, problem: matmul.Problem) -> Iterator[_Subject]:
    def operands(format: str, rows: int, is_across: bool) -> list[vg.Array]:
        shape = (problem.batches, problem.k, rows) if is_across else (problem.batches, rows, problem.k)
        stored = _rotation(device, format, shape[problem.batches == 1 :])
        return [each.mT for each in stored] if is_across else stored

    xs = operands(problem.x_type, problem.m, problem.x_across)
    ws = operands(problem.w_type, problem.n, problem.w_across or problem.w_transposed)
    calls = [describe("measure", vg.matmul, (x, w.mT), {}) for x, w in zip(xs, ws, strict=False)]
    yield _Subject(Case(problem, problem in HELD_OUT_PRODUCTS, {}), calls)


def _attentions(device: vg.Device, cache: tuple[str, int, int, int, int]) -> Iterator[_Subject]:
    format, kv_heads, group, d, keys = cache
    caches = _rotation(device, format, (2, 1, kv_heads, keys, d))

    for queries in (count for count in QUERIES if count * keys <= 4096 * 4096):
        q = vg.asarray(random_weights("F16", (1, kv_heads * group, queries, d), size=1), device=device)
        problem = attention.Problem(kv_heads, queries * group, keys, d, d, format, format)
        calls = [describe("measure", vg.attention, (q, *both), {"qk_precision": "float16"}) for both in caches]
        yield _Subject(Case(problem, cache in HELD_OUT_CACHES, {}), calls)
