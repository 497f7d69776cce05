"""Measure vkgemm, its peers and the device's ceilings, and write the results as JSON."""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import vkgemm as vg
from bench.jobs import CEILINGS, Job, Message, Setup, jobs_of, waves
from bench.suites import SUITES
from bench.worker import JobError, Worker
from vkgemm._bench import Results, Row
from vkgemm._bench.results import Agreement, Ceilings
from vkgemm._cli.arguments import names_from
from vkgemm._cli.output import print_line, print_message


class Record:
    """The results so far. Every case is there from the start, and is skipped until it is measured."""

    def __init__(self, device: vg.Device, jobs: Sequence[Job], path: Path) -> None:
        self._device, self._path, self._start = device, path, time.monotonic()
        self._rows = {row.case: replace(row, reason="the run ended first") for job in jobs for row in job.rows()}
        self._ceilings: Ceilings | None = None
        self._host: dict[str, float] = {}
        self._agreement: list[Agreement] = []
        self.notes: dict[str, str] = {}
        self.vkgemm_failed = False

    def add(self, job: Job, message: Message) -> None:
        if isinstance(message, Row):
            self._rows[message.case] = replace(message, suite=job.suite)
            if message.status != "ok":
                self.say(f"{job.name}: {' '.join(map(str, message.case[2:]))}: {message.status}: {message.reason}")
            self.vkgemm_failed |= message.status == "wrong" and job.engine == "vkgemm"
        elif isinstance(message, Agreement):
            self._agreement.append(message)
            if message.status != "ok":
                detail = message.reason or f"the error is {message.error}, and the limit is {message.limit}"
                self.say(f"{job.name}: {message.case}, {message.path}: {message.status}: {detail}")
            self.vkgemm_failed |= message.status == "wrong"
        elif isinstance(message, Ceilings):
            self._ceilings = message
        elif isinstance(message, dict):
            self._host |= message

    def fail(self, job: Job, error: JobError) -> None:
        self.say(f"{job.name} failed: {error}")
        self.notes[job.name] = f"failed: {error}"
        self.vkgemm_failed |= job.engine == "vkgemm"
        for row in job.rows():
            if self._rows[row.case].status == "skipped":
                self._rows[row.case] = replace(row, reason=str(error))

    def say(self, text: str) -> None:
        print_line(f"{time.monotonic() - self._start:6.1f} s  {text}")

    def save(self) -> None:
        results = Results.measured_now(self._device, self._rows.values(), self._ceilings)
        document = replace(results, host=self._host, notes=self.notes, agreement=self._agreement).to_json()
        # Renamed into place, so that a run that is killed leaves a whole file.
        partial = self._path.with_name(self._path.name + ".partial")
        partial.write_text(json.dumps(document, indent=1, allow_nan=False) + "\n", encoding="utf-8")
        partial.replace(self._path)


def run_wave(jobs: Sequence[Job], setup: Setup, record: Record, logs: Path, limit_s: float) -> None:
    """All prepare at once. Only when the last is ready is any timed, and then one at a time."""
    record.say(f"preparing {len(jobs)} processes")
    workers: list[Worker] = []
    try:
        for index, job in enumerate(jobs):
            workers.append(Worker(job, setup, logs / f"{index}.log"))
        deadline = time.monotonic() + limit_s
        ready = [worker for worker in workers if _becomes_ready(worker, record, deadline)]
        for worker in ready:
            record.say(f"timing {worker.job.name}")
            try:
                for message in worker.take_turn(time.monotonic() + limit_s):
                    record.add(worker.job, message)
            except JobError as error:
                _abandon(worker, record, error)
            record.save()
    finally:
        for worker in workers:
            worker.kill()
        record.save()
        for worker in workers:
            worker.wait_until_gone()


def _becomes_ready(worker: Worker, record: Record, deadline: float) -> bool:
    try:
        version = worker.wait_until_ready(deadline).version
    except JobError as error:
        _abandon(worker, record, error)
        return False
    if version:
        record.notes[worker.job.engine] = version
    return True


def _abandon(worker: Worker, record: Record, error: JobError) -> None:
    record.fail(worker.job, error)
    worker.kill()
    worker.wait_until_gone()


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.run", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="FILE.json")
    add("--suites", type=names_from(tuple(SUITES)), nargs="+", metavar="LIST", help=f"default: {','.join(SUITES)}")
    add("--ggml", type=os.path.abspath, metavar="LIB_DIR", help="the folder with libggml-base and libggml-vulkan")
    add("--no-torch", action="store_true", help="leave out cuBLAS, and PyTorch's attention and int4 kernel")
    add("--device", metavar="SELECTOR", help="an index or part of a name")
    add("--workers", type=int, default=3 * (os.cpu_count() or 1), metavar="N", help="the most processes at once")
    add("--time-limit", type=float, default=150, metavar="SECONDS", help="for a process to prepare, and to measure")
    add("--small", action="store_true", help="tiny shapes, to try the set-up (always so on a CPU driver)")
    options = parser.parse_args(argv)
    if options.workers < 1 or not 0 < options.time_limit < 1e6:
        parser.error("--workers must be positive, and --time-limit between 0 and a million")
    if options.out.is_dir() or not options.out.parent.is_dir() or not os.access(options.out.parent, os.W_OK):
        parser.error(f"cannot write {str(options.out)!r}: name a file in a folder that exists and is writable")
    return options


def _run(options: argparse.Namespace, folder: Path) -> int:
    # The workers inherit these: nothing is tuned, and no idle BLAS threads spin on the cores.
    os.environ.update(VKGEMM_CACHE_DIR=str(folder / "cache"), OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")
    with vg.Device(options.device) as device:
        peers = ["ggml"] * bool(options.ggml) + ["cublas", "torch"] * (not options.no_torch)
        jobs = [CEILINGS]
        for name in dict.fromkeys(name for names in options.suites or [SUITES] for name in names):
            for part in SUITES[name]:
                jobs += jobs_of(name, part.shrunk() if options.small or device.caps.kind == "cpu" else part, peers)
        record, setup = Record(device, jobs, options.out), Setup(device.caps, options.device, options.ggml)
        record.say(f"{device.caps.name}, {device.caps.driver}")
        for wave in waves(jobs, device.caps.max_memory, options.workers):
            run_wave(wave, setup, record, Path(tempfile.mkdtemp(dir=folder)), options.time_limit)
        record.say(f"wrote {options.out}")
        return int(record.vkgemm_failed)


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(argv)
    try:
        with tempfile.TemporaryDirectory() as folder:
            return _run(options, Path(folder))
    except vg.VkgemmError as error:
        print_message("error", error)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
