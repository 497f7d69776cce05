"""Checks each fast kernel against a known answer before a call first relies on it, since drivers can lie."""

import dataclasses
import threading
import warnings
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vkgemm._cache import verdicts
from vkgemm._core.errors import DeviceLostError, OutOfMemoryError, UnsupportedError, VkgemmError
from vkgemm._engine.array import upload
from vkgemm._engine.device import Device, callers_depth
from vkgemm._engine.host import HostData
from vkgemm._engine.program import Program
from vkgemm._oracle import reference
from vkgemm._plan.attention.arguments import parse_options
from vkgemm._plan.attention.calls import plan_attention
from vkgemm._plan.layout import Layout
from vkgemm._plan.matmul.calls import Options, plan_linear
from vkgemm._plan.matmul.scaled import plan_scaled
from vkgemm._plan.plan import Plan
from vkgemm._plan.selection import restricted

TOLERANCE = 5e-3
ROWS = 130  # just over the usual tiles, so that a subgroup which is missing leaves a hole
_DEFAULTS = Options(None, "float32", None)


class Question(NamedTuple):
    """A small call, with ragged edges, whose first output should be `answer`."""

    planner: Callable[..., Plan]
    inputs: tuple[NDArray[Any] | None, ...]
    options: Any
    answer: NDArray[Any]


def checked_program(device: Device, key: Hashable, make_plan: Callable[[], Plan]) -> Program:
    """The program of the best plan whose kernel is known to work."""
    device._check_usable()
    plan = make_plan()
    kernel = plan._choice.candidate.kernel if plan._choice and plan.path != "plain" else None
    if kernel and kernel not in device._verdicts:
        check = _start_check(device, kernel)
        with suppress(VkgemmError):  # it comes again below, unless the kernel is dropped
            Program(plan, device._executor.context.pipelines)
        _record(device, kernel, check.result())
    if kernel in device.caps.failed_kernels:
        plan = make_plan()
        if plan._choice and plan._choice.candidate.kernel != kernel:
            return checked_program(device, key, make_plan)
    return device._program(key, lambda: plan)


def _start_check(device: Device, kernel: str) -> Future[str | None]:
    """A thread of its own keeps the check out of the caller's capture, and compiles beside the call's pipelines."""
    verdict: Future[str | None] = Future()

    def check() -> None:
        try:
            verdict.set_result(_fault_of(device, kernel))
        except BaseException as error:
            verdict.set_exception(error)

    # Not an executor, which takes no work once the main thread has returned.
    try:
        threading.Thread(target=check).start()
    except RuntimeError:  # Python is shutting down
        verdict.set_result(None)
    return verdict


def _record(device: Device, kernel: str, fault: str | None) -> None:
    with device._lock:
        if fault is None or kernel in device._verdicts:
            return
        known = device._verdicts | {kernel: not fault}
        # In this order, so that no thread sees the verdict before it holds.
        device._caps = dataclasses.replace(device.caps, failed_kernels=verdicts.failures(known))
        device._verdicts = known
        if fault:
            device._programs.clear()  # some may date from when the check had no room to run
    verdicts.save(device.caps, kernel, not fault)
    if fault:
        warnings.warn(
            f"vkgemm: {kernel} {fault} on {device.caps.name} ({device.caps.driver}), so the next best kernel takes its "
            f"place. Please report it. To check again, delete {verdicts.file_path(device.caps)}",
            RuntimeWarning,
            callers_depth(),
        )


def _fault_of(device: Device, kernel: str) -> str | None:
    """What is wrong with the kernel: "" if nothing, and None if this device's limits leave no room to find out."""
    question = _question_for(kernel)
    try:
        error = reference.row_error(_ask(device, kernel, question), question.answer)
    except (OutOfMemoryError, UnsupportedError):
        return None
    except DeviceLostError:
        raise
    except VkgemmError as failure:
        device._check_usable()
        return f"failed ({failure})"
    return "" if error <= TOLERANCE else f"gave a wrong result (a relative error of {error:.1e})"


def _question_for(kernel: str) -> Question:
    def waves(*shape: int, dtype: Any = np.float16, size: int = 1) -> NDArray[Any]:
        angles = np.arange(np.prod(shape)).reshape(shape) ** 2 % 1009 + sum(shape)
        return np.asarray(size * np.sin(angles)).astype(dtype)

    if kernel.startswith("attention"):
        q, k, v = waves(1, 2, ROWS // 2, 64, size=3), waves(1, 1, 70, 64), waves(1, 1, 70, 64)[:, :, ::-1].copy()
        options = parse_options(None, None, True, None, False, None)
        return Question(plan_attention, (q, k, v, *[None] * 4), options, reference.attention(q, k, v, causal=True)[0])
    if kernel.startswith("integer"):
        a, b, one = (
            waves(ROWS, 256, dtype=np.int8, size=127),
            waves(ROWS + 1, 256, dtype=np.int8, size=127),
            np.ones(1, "f4"),
        )
        return Question(plan_scaled, (a, b, one, one), _DEFAULTS, reference.linear(a, b))
    x, w = waves(ROWS, 256, dtype=np.float32), waves(ROWS + 1, 256)
    return Question(plan_linear, (x, w, *[None] * 4), _DEFAULTS, reference.linear(x, w))


def _ask(device: Device, kernel: str, question: Question) -> NDArray[Any]:
    hosts = [None if value is None else HostData(kernel, value) for value in question.inputs]
    with restricted(kernel=kernel, splits=1):
        plan = question.planner(device.caps, *[host and host.layout for host in hosts], None, False, question.options)
    program = Program(plan, device._executor.context.pipelines)
    output: Layout = program.outputs[0]
    result = np.full(output.shape, np.nan, np.float16 if output.type == "F16" else np.float32)
    arrays = [upload(device, host) if host else None for host in (*hosts, HostData(kernel, result))]
    buffers, addresses = zip(
        *((None, 0) if each is None else (each._buffer, each._address) for each in arrays), strict=True
    )
    with device._session() as executor, executor.unprofiled():
        executor.run(program, buffers, list(addresses), poison=False)
        # Not `numpy()`, which would take an error that a KV cache has left for its owner.
        executor.context.staging.download(buffers[-1].block, 0, result.reshape(-1).view(np.uint8))
    return result
