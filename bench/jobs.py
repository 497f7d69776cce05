"""Splits suites into jobs, each for one process, and jobs into waves that fit the machine together."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from bench.suites import GGML_PATHS, TORCH_BACKENDS, Part
from vkgemm._bench import WORKLOADS, Row, Sweep
from vkgemm._bench.results import Agreement, Ceilings
from vkgemm._bench.runner import AUTOMATIC, copies_to_rotate, shape_name
from vkgemm._core.caps import Caps

_PROCESS_BYTES = 400 << 20  # a driver's context, and scratch
_OTHER_JOB_BYTES = 600 << 20  # the ceilings, the host's figures, or the agreement with PyTorch


@dataclass(frozen=True)
class Job:
    suite: str
    engine: str
    op: str
    sweeps: tuple[Sweep, ...] = ()
    paths: tuple[str, ...] = (AUTOMATIC,)
    part: str = ""  # tells it from the engine's other jobs in the suite

    @property
    def name(self) -> str:
        return f"{self.suite}: {self.engine} {self.part}".rstrip()

    def row(self, format: str, shape: Sequence[int], m: int, path: str = AUTOMATIC) -> Row:
        """A case, as yet unmeasured."""
        return Row(self.engine, self.op, format, shape_name(tuple(shape)), m, path, "skipped", suite=self.suite)

    def rows(self) -> list[Row]:
        return [
            self.row(format, shape, m, path)
            for sweep in self.sweeps
            for shape in sweep.shapes
            for format in sweep.formats
            for path in self.paths
            for m in sweep.ms
            if self.op in WORKLOADS
        ]


@dataclass(frozen=True)
class Setup:
    """What every job of a run shares."""

    caps: Caps
    selector: str | None
    ggml_folder: str | None


@dataclass(frozen=True)
class Ready:
    """The job has nothing left to upload or compile, and waits for its turn."""

    version: str = ""


Message = Ready | Row | Ceilings | Agreement | dict[str, float]
CEILINGS = Job("ceilings", "vkgemm", "ceilings")


def jobs_of(suite: str, part: Part, available_peers: Sequence[str]) -> Iterator[Job]:
    peers = set(part.peers) & set(available_peers)
    ours = Job(suite, "vkgemm", part.op, part.sweeps, part.paths, part.name)
    if part.op == "agreement":
        yield from (replace(ours, engine=peer) for peer in peers)  # vkgemm runs in the peer's process
        return
    yield ours
    if "ggml" in peers:
        # ggml compiles one pipeline at a time, and settles its path as it starts. So each gets a process.
        for path in dict.fromkeys(GGML_PATHS[path] for path in part.paths):
            for format in dict.fromkeys(format for sweep in part.sweeps for format in sweep.formats):
                sweeps = tuple(replace(sweep, formats=(format,)) for sweep in part.sweeps if format in sweep.formats)
                name = f"{part.name} {format} {'' if path == AUTOMATIC else path}".strip()
                yield Job(suite, "ggml", part.op, sweeps, (path,), name)
    in_float16 = tuple(replace(sweep, formats=("F16",)) for sweep in part.sweeps)
    if "cublas" in peers:
        yield replace(ours, engine="cublas", sweeps=in_float16, paths=(AUTOMATIC,))
    if "torch" in peers and part.op == "linear":
        yield replace(ours, engine="torch", paths=(AUTOMATIC,))  # its int4 kernel, on the same weights
    elif "torch" in peers:
        yield replace(ours, engine="torch", sweeps=in_float16, paths=tuple(TORCH_BACKENDS))


def waves(jobs: Sequence[Job], max_memory: int, most_jobs: int) -> Iterator[list[Job]]:
    wave: list[Job] = []
    for job in jobs:
        needed = sum(_device_bytes(member, max_memory) for member in (*wave, job))
        if wave and (len(wave) == most_jobs or needed > 0.7 * max_memory):
            yield wave
            wave = []
        wave.append(job)
    yield wave


def _device_bytes(job: Job, max_memory: int) -> int:
    if job.op not in WORKLOADS:
        return _PROCESS_BYTES + _OTHER_JOB_BYTES
    total, workload = _PROCESS_BYTES, WORKLOADS[job.op]
    for sweep in job.sweeps:
        most = workload.most_copies(min(sweep.ms))
        for shape in sweep.shapes:
            footprints = [workload.footprint(format, shape, max(sweep.ms)) for format in sweep.formats]
            total += footprints[0][1] + sum(size * copies_to_rotate(size, max_memory, most) for size, _ in footprints)
    return total
