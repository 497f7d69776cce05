"""vkgemm, measured as `vkgemm bench` measures it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

import vkgemm as vg
from bench.jobs import Job, Message, Ready, Setup
from vkgemm._bench import WORKLOADS
from vkgemm._bench.ceilings import prepare_ceilings
from vkgemm._bench.runner import prepare_benchmark


@cache
def open_device(selector: str | None) -> vg.Device:
    """It stays open until the process ends, because closing it is slow."""
    return vg.Device(selector, repeatable=True)


def workload(job: Job, setup: Setup) -> Iterator[Message]:
    rows = prepare_benchmark(open_device(setup.selector), WORKLOADS[job.op], job.sweeps, job.paths)
    yield Ready()
    yield from rows


def ceilings(job: Job, setup: Setup) -> Iterator[Message]:
    measure = prepare_ceilings(open_device(setup.selector))
    yield Ready()
    yield measure()
