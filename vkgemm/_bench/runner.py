"""Times and checks the cases of any workload."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import vkgemm as vg
from vkgemm._bench.pacing import Pacer
from vkgemm._bench.results import Row
from vkgemm._bench.workload import Shape, Subject, Sweep, Trial, Workload, rotation
from vkgemm._engine.timing import measure
from vkgemm._plan.selection import restricted

AUTOMATIC = "auto"
NO_LANE_ORDER = "no-lane-order"  # the coopmat path, held to the kernel that needs no lane order

_ROTATED_BYTES = 300_000_000  # several times the largest GPU caches, so that weights come from memory as a model's do
_MOST_COPIES = 1024  # tiny weights would otherwise take minutes to upload and record
_COMPILE_THREADS = 16
_CANNOT_RUN = (vg.UnsupportedError, vg.OutOfMemoryError)


@dataclass
class _Group:
    """The cases that share weights."""

    format: str
    shape: Shape
    ms: tuple[int, ...]
    weight_bytes: int = 0
    other_bytes: int = 0
    problem: str | None = None
    subject: Subject | None = None
    copies: list[Any] = field(default_factory=list)
    trials: dict[int, Trial] = field(default_factory=dict)


def run_benchmark(
    device: vg.Device, workload: Workload, sweep: Sweep, paths: Sequence[str] = (AUTOMATIC,)
) -> Generator[Row, None, None]:
    """One row for each shape, format, path and m, in that order, as soon as it is measured."""
    groups = [_size_up(device, workload, sweep, format, shape) for shape in sweep.shapes for format in sweep.formats]
    pacer = Pacer(device.caps.kind != "cpu")
    # The other half is for the rotated copies, for scratch and for other programs.
    for batch in _batches(groups, device.caps.max_memory // 2):
        _load(device, workload, sweep, batch)
        _compile(workload, batch, paths)
        for group in batch:
            _add_copies(device, workload, group)
            yield from _run_group(device, workload, group, paths, pacer)


def prepare_benchmark(
    device: vg.Device, workload: Workload, sweeps: Sequence[Sweep], paths: Sequence[str] = (AUTOMATIC,)
) -> Iterator[Row]:
    """Upload and compile everything now, so that the iterator only measures. It all has to fit in memory at once."""
    groups: list[_Group] = []
    for sweep in sweeps:
        batch = [_size_up(device, workload, sweep, format, shape) for shape in sweep.shapes for format in sweep.formats]
        _load(device, workload, sweep, batch)
        groups += batch
    _compile(workload, groups, paths)
    for group in groups:
        _add_copies(device, workload, group)
    device.synchronize()
    pacer = Pacer(device.caps.kind != "cpu")
    return (row for group in groups for row in _run_group(device, workload, group, paths, pacer))


def shape_name(shape: Shape) -> str:
    return "x".join(map(str, shape))


def judged(row: Row, time_us: float, error: float, tolerance: float, flops: int, bytes_moved: int) -> Row:
    """`row` with the outcome of one measurement."""
    right = error <= tolerance
    return replace(
        row,
        status="ok" if right else "wrong",
        reason=None if right else f"the error is {error:.1e}, and the limit is {tolerance:.0e}",
        time_us=round(time_us, 3),
        tflops=_rate(flops / 1e6, time_us),
        gb_per_s=_rate(bytes_moved / 1e3, time_us),
        error=float(f"{error:.3g}") if math.isfinite(error) else None,
        flops=flops,
    )


def copies_to_rotate(weight_bytes: int, max_memory: int, most: int | None = None) -> int:
    wanted = min(math.ceil(_ROTATED_BYTES / weight_bytes), most or _MOST_COPIES, _MOST_COPIES)
    return max(1, min(wanted, max_memory // 4 // weight_bytes))


def forced_path(path: str) -> str | None:
    """The `path=` of a call on a benchmark's path. The call also has to be inside `restriction_to`."""
    return {AUTOMATIC: None, NO_LANE_ORDER: "coopmat"}.get(path, path)


def restriction_to(workload: Workload, path: str) -> AbstractContextManager[None]:
    return restricted(kernel=workload.orderless_kernel) if path == NO_LANE_ORDER else nullcontext()


def _size_up(device: vg.Device, workload: Workload, sweep: Sweep, format: str, shape: Shape) -> _Group:
    """Refuse what cannot fit before the host spends time and memory on making it."""
    try:
        group = _Group(format, shape, sweep.ms, *workload.footprint(format, shape, max(sweep.ms)))
    except vg.UnsupportedError as error:
        return _Group(format, shape, sweep.ms, problem=str(error))
    needed = group.weight_bytes + group.other_bytes
    if needed > device.caps.max_memory:
        reason = f"needs {needed >> 20} MiB at m = {max(sweep.ms)}; the device has {device.caps.max_memory >> 20} MiB"
        return _Group(format, shape, sweep.ms, problem=reason)
    return group


def _batches(groups: Sequence[_Group], budget: int) -> Iterator[list[_Group]]:
    """Runs of groups that can be loaded together. Most benchmarks are one."""
    # The host keeps the weights too, and may have much less memory than a large GPU.
    budget = min(budget, 4 << 30)
    batch: list[_Group] = []
    for group in groups:
        shared = {member.shape: member.other_bytes for member in (*batch, group) if not member.problem}
        if batch and sum(shared.values()) + sum(member.weight_bytes for member in (*batch, group)) > budget:
            yield batch
            batch = []
        batch.append(group)
    yield batch


def _load(device: vg.Device, workload: Workload, sweep: Sweep, batch: Sequence[_Group]) -> None:
    makers: dict[Shape, Callable[[str], Subject]] = {}
    for group in batch:
        if group.problem:
            continue
        try:
            if group.shape not in makers:
                makers[group.shape] = workload.prepare(device, group.shape, max(sweep.ms))
            subject = makers[group.shape](group.format)
            group.copies = [subject.upload()]
            group.subject, group.trials = subject, {m: subject.trial(m) for m in sweep.ms}
        except (*_CANNOT_RUN, MemoryError) as error:
            group.problem = str(error) or "the host is out of memory"


def _compile(workload: Workload, batch: Sequence[_Group], paths: Sequence[str]) -> None:
    """Drivers compile in parallel, and a first call is what builds a pipeline."""

    def call_once(trial: Trial, weights: Any, path: str) -> None:
        # The timed call meets the same refusal, and reports it.
        with suppress(*_CANNOT_RUN), restriction_to(workload, path):
            trial.function(*trial.arguments(weights), *trial.variations[0], **_keywords(trial, path))

    pool = ThreadPoolExecutor(_COMPILE_THREADS)
    try:
        calls = [
            pool.submit(call_once, trial, group.copies[0], path)
            for group in batch
            for trial in group.trials.values()
            for path in paths
        ]
        for call in calls:
            call.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _add_copies(device: vg.Device, workload: Workload, group: _Group) -> None:
    if group.subject is None or device.caps.kind == "cpu":
        return
    most = workload.most_copies(min(group.ms))
    # Other programs may hold much of the memory. The row says how many copies there were.
    with suppress(vg.OutOfMemoryError):
        for _ in range(1, copies_to_rotate(group.weight_bytes, device.caps.max_memory, most)):
            group.copies.append(group.subject.upload())


def _keywords(trial: Trial, path: str) -> dict[str, Any]:
    return {**trial.keywords, "path": forced_path(path)}


def _run_group(
    device: vg.Device, workload: Workload, group: _Group, paths: Sequence[str], pacer: Pacer
) -> Iterator[Row]:
    for path in paths:
        for m in group.ms:
            row = Row("vkgemm", workload.name, group.format, shape_name(group.shape), m, path, "skipped", group.problem)
            yield row if group.problem else _run_case(device, workload, group, row, pacer)
    group.subject, group.copies, group.trials = None, [], {}


def _run_case(device: vg.Device, workload: Workload, group: _Group, row: Row, pacer: Pacer) -> Row:
    trial = group.trials[row.m]
    keywords = _keywords(trial, row.requested_path)
    arguments = [(*trial.arguments(weights), *more) for weights, more in rotation(group.copies, trial.variations)]

    def call(index: int) -> None:
        trial.function(*arguments[index % len(arguments)], **keywords)

    try:
        with restriction_to(workload, row.requested_path):
            plan = vg.explain(trial.function, *arguments[0], **keywords)
            trial.poison()
            time_us = pacer.time_us(lambda seconds: measure(device, call, min_repeats=len(arguments), warmup_s=seconds))
    except _CANNOT_RUN as refusal:
        return replace(row, reason=str(refusal))
    weight_bytes = trial.read_weight_bytes or group.weight_bytes
    row = replace(row, path=plan.path, kernel=plan.kernel, copies=len(group.copies), weight_bytes=weight_bytes)
    # This reads what the timed calls wrote, so a fault that shows only in a captured graph is caught too.
    return judged(row, time_us, trial.error(), trial.tolerance, trial.flops, trial.bytes_moved)


def _rate(amount: float, time_us: float) -> float | None:
    # A coarse timestamp clock can read zero.
    return float(f"{amount / time_us:.5g}") if time_us > 0 else None
