"""Compiles a call's candidates on threads, a few ahead of the one that is being timed."""

import os
import time
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import islice

from vkgemm._engine.launch import Request, prepare
from vkgemm._ops.call import Call
from vkgemm._plan.selection import Candidate

MOST_THREADS = 8
WAIT_SLICE_S = 0.1  # Windows handles Ctrl-C only between waits


def compile_ahead(jobs: Iterable[tuple[Call, Candidate]], deadline: float) -> Generator[Future[Request], None, None]:
    """Each job's finished future, in order, until the deadline."""
    threads = max(1, min(MOST_THREADS, (os.cpu_count() or 1) - 1))
    pool = ThreadPoolExecutor(threads, "vkgemm-tune")
    submitted = (pool.submit(_compile, *job) for job in jobs)
    pending: deque[Future[Request]] = deque()
    try:
        while (left_s := deadline - time.monotonic()) > 0:
            pending.extend(islice(submitted, threads + 1 - len(pending)))
            if not pending:
                return
            if wait([pending[0]], min(left_s, WAIT_SLICE_S)).done:
                yield pending.popleft()
    finally:
        # A driver cannot be stopped in mid-compile, and waiting for it would overrun the budget.
        pool.shutdown(wait=False, cancel_futures=True)


def _compile(call: Call, candidate: Candidate) -> Request:
    request = call.request._replace(restriction=(("candidate", candidate),), on_trial=True)
    prepare(call.device, request)
    return request
