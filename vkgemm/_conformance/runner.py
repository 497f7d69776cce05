"""Runs cases on a device, and turns whatever happens into a result."""

from __future__ import annotations

import os
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from vkgemm._conformance.case import Case, Result, Status
from vkgemm._conformance.expect import Mismatch
from vkgemm._core.errors import UnsupportedError
from vkgemm._engine.services import poisoning, validation_messages

if TYPE_CHECKING:
    from vkgemm import Device

_MOST_JOBS = 12


def default_jobs(device: Device) -> int:
    """On a GPU the time goes on compiling pipelines, which threads share out. A CPU driver needs the cores itself."""
    return 1 if device.caps.kind == "cpu" else min(os.cpu_count() or 1, _MOST_JOBS)


def run_cases(
    cases: Sequence[Case], device: Device, jobs: int = 1, on_result: Callable[[Result], None] = lambda result: None
) -> list[Result]:
    """One result for each case, in order. `on_result` is called as each ends, on the thread that ran it."""

    def run(case: Case) -> Result:
        result = _run_case(case, device)
        on_result(result)
        return result

    pool = ThreadPoolExecutor(jobs)
    try:
        with poisoning(device):
            return list((pool.map if jobs > 1 else map)(run, cases))
    finally:
        pool.shutdown(cancel_futures=True)


def obstacle_to(case: Case, device: Device) -> str | None:
    """Why the device cannot run the case, if that is known beforehand."""
    is_too_large = case.large and device.caps.kind == "cpu"
    return case.route.obstacle(device) or ("too large for a CPU driver" if is_too_large else None)


def _run_case(case: Case, device: Device) -> Result:
    if obstacle := obstacle_to(case, device):
        return Result(case, "skipped", obstacle)

    status: Status = "failed"
    reason, error = "", 0.0
    start, earlier_messages = time.perf_counter(), len(validation_messages(device))
    try:
        error = case.run(device)
        status = "passed"
    except Mismatch as mismatch:
        reason = str(mismatch)
    except Exception as fault:
        if case.excuse and isinstance(fault, UnsupportedError):
            status, reason = "skipped", case.excuse
        else:
            frame = traceback.extract_tb(fault.__traceback__)[-1]
            reason = f"{type(fault).__name__}: {fault} ({os.path.basename(frame.filename)}:{frame.lineno})"
    if status != "failed" and (messages := validation_messages(device)[earlier_messages:]):
        status, reason = "failed", f"validation layer: {messages[0]}"
    return Result(case, status, reason, error, time.perf_counter() - start)
