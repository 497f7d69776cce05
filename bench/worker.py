"""Runs a job in a process of its own, so that a crash or a hang costs that job alone."""

from __future__ import annotations

import multiprocessing
import os
import sys
import time
from collections.abc import Iterator
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from bench.engines import ENGINES
from bench.jobs import Job, Message, Ready, Setup


class JobError(Exception):
    """Why a job gave no more results."""


class Worker:
    """Starts to prepare at once, and measures only in `take_turn`."""

    def __init__(self, job: Job, setup: Setup, log: Path) -> None:
        self.job, self._log = job, log
        log.touch()
        context = multiprocessing.get_context("spawn")  # drivers do not survive fork
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(job, setup, log, far_end), daemon=True)
        self._process.start()
        far_end.close()

    def wait_until_ready(self, deadline: float) -> Ready:
        message = self._receive(deadline)
        assert isinstance(message, Ready)
        return message

    def take_turn(self, deadline: float) -> Iterator[Message]:
        try:
            self._pipe.send("go")
        except OSError:
            raise self._crash() from None
        while (message := self._receive(deadline)) is not None:
            yield message

    def kill(self) -> None:
        self._process.kill()

    def wait_until_gone(self) -> None:
        self._process.join()

    def _receive(self, deadline: float) -> Message | None:
        # On Windows, a process that dies before it has taken its end of the pipe leaves that open.
        ready = wait([self._pipe, self._process.sentinel], max(deadline - time.monotonic(), 0))
        if self._pipe not in ready:
            raise self._crash() if ready else JobError("it ran past the time limit")
        try:
            message: Message | JobError | None = self._pipe.recv()
        except (EOFError, OSError):
            raise self._crash() from None
        if isinstance(message, JobError):
            raise message
        return message

    def _crash(self) -> JobError:
        self._process.join(5)
        last_words = " ".join(self._log.read_text(errors="replace").split())[-400:]
        return JobError(f"it ended with status {self._process.exitcode}: {last_words}")


def _serve(job: Job, setup: Setup, log: Path, pipe: Any) -> None:
    # Libraries in C print straight to the descriptors.
    with log.open("ab") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    try:
        for message in ENGINES[job.engine, job.op](job, setup):
            pipe.send(message)
            if isinstance(message, Ready):
                pipe.recv()
        pipe.send(None)
    except Exception as error:
        pipe.send(JobError(f"{type(error).__name__}: {error}"))
    # Wait to be killed. Leaving now would take the driver's time while the next job is measured.
    pipe.poll(None)
