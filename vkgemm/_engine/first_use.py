"""Checks each fast kernel against a known answer before a call first relies on it, since drivers can lie."""

import dataclasses
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vkgemm._cache import verdicts
from vkgemm._core.dtypes import ELEMENT_TYPES
from vkgemm._core.errors import DeviceLostError, OutOfMemoryError, UnsupportedError, VkgemmError
from vkgemm._core.warn import warn
from vkgemm._engine.host import HostData
from vkgemm._engine.launch import Request, plan_of
from vkgemm._engine.program import Program
from vkgemm._engine.trial import run_trial
from vkgemm._oracle import reference, tolerances
from vkgemm._plan.attention.arguments import parse_options
from vkgemm._plan.attention.calls import plan_attention
from vkgemm._plan.matmul.calls import Options, plan_linear
from vkgemm._plan.matmul.scaled import plan_scaled
from vkgemm._plan.plan import Plan

if TYPE_CHECKING:
    from vkgemm._engine.device import Device

ROWS = 130  # just over the usual tiles, so that a subgroup which is missing leaves a hole
_DEFAULTS = Options(None, "float32", None)


class Question(NamedTuple):
    """A small call, with ragged edges, whose first output should be `answer`."""

    planner: Callable[..., Plan]
    inputs: tuple[NDArray[Any] | None, ...]
    options: Any
    answer: NDArray[Any]


def checked_plan(device: "Device", request: Request) -> Plan:
    """The best plan whose kernel is known to work."""
    plan = plan_of(device, request)
    kernel = plan._choice.candidate.kernel if plan._choice and plan.path != "plain" else None
    if kernel and kernel not in device._verdicts:
        check = _start_check(device, kernel)
        with suppress(VkgemmError):  # it comes again later, unless the kernel is dropped
            Program(plan, device._executor.context.pipelines)
        _record(device, kernel, check.result())
    if kernel in device.caps.failed_kernels:
        plan = plan_of(device, request)
        if plan._choice and plan._choice.candidate.kernel != kernel:
            return checked_plan(device, request)
    return plan


def _start_check(device: "Device", kernel: str) -> Future[str | None]:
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


def _record(device: "Device", kernel: str, fault: str | None) -> None:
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
        warn(
            f"vkgemm: {kernel} {fault} on {device.caps.name} ({device.caps.driver}), so the next best kernel takes its "
            f"place. Please report it. To check again, delete {verdicts.file_path(device.caps)}"
        )


def _fault_of(device: "Device", kernel: str) -> str | None:
    """What is wrong with the kernel: "" if nothing, and None if this device's limits leave no room to find out."""
    question = _question_for(kernel)
    try:
        error = reference.row_error(_ask(device, kernel, question), question.answer)
    except (OutOfMemoryError, UnsupportedError):
        return None
    except DeviceLostError:
        raise
    except VkgemmError as failure:
        device._ready()
        return f"failed ({failure})"
    return "" if error <= tolerances.FIRST_USE else f"gave a wrong result (a relative error of {error:.1e})"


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


def _ask(device: "Device", kernel: str, question: Question) -> NDArray[Any]:
    layouts = [None if value is None else HostData(kernel, value).layout for value in question.inputs]
    arguments = (*layouts, None, False, question.options)
    request = Request(question.planner, arguments, (("kernel", kernel), ("splits", 1)))
    (output,) = plan_of(device, request)._outputs
    return run_trial(device, request, question.inputs, np.full(output.shape, np.nan, ELEMENT_TYPES[output.type]))
