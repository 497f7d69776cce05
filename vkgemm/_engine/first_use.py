"""Checks each kernel against a known answer before a call first relies on it, since drivers can lie.

Before a kernel's first long dispatch it is timed too, since estimates can be far out and Windows has a watchdog.
"""

import dataclasses
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from vkgemm._cache import verdicts
from vkgemm._core.dtypes import ELEMENT_TYPES
from vkgemm._core.errors import DeviceLostError, OutOfMemoryError, UnsupportedError, VkgemmError
from vkgemm._core.warn import warn
from vkgemm._engine.host import HostData
from vkgemm._engine.launch import Request, plan_of
from vkgemm._engine.program import Program
from vkgemm._engine.self_test_cases import Question, question_for
from vkgemm._engine.threads import start
from vkgemm._engine.trial import run_trial, time_trial_us
from vkgemm._plan.plan import Plan, is_long

if TYPE_CHECKING:
    from vkgemm._engine.device import Device

TIMED_SCALE = 6  # about 2 GFLOP


def checked_plan(device: "Device", request: Request) -> Plan:
    """The best plan whose kernel is known to work."""
    plan = plan_of(device, request)
    if plan._choice is None:
        return plan
    kernel = plan._choice.candidate.kernel
    if kernel not in device._verdicts:
        check = start(_fault_of, device, kernel)
        with suppress(VkgemmError):  # it comes again later, unless the kernel is dropped
            Program(plan, device._executor.context.pipelines)
        _record(device, kernel, check.result())
    if kernel in device.caps.failed_kernels:
        plan = plan_of(device, request)
        if plan._choice and plan._choice.candidate.kernel != kernel:
            return checked_plan(device, request)
    return _with_measured_rate(device, request, kernel) if _needs_timing(device, plan, kernel) else plan


def is_checked(device: "Device", plan: Plan) -> bool:
    """Whether `checked_plan` would give it at once."""
    kernel = plan._choice and plan._choice.candidate.kernel
    return not kernel or (kernel in device._verdicts and not _needs_timing(device, plan, kernel))


def _needs_timing(device: "Device", plan: Plan, kernel: str) -> bool:
    is_unmeasured = kernel not in dict(device.caps.slowness)
    return is_unmeasured and any(is_long(dispatch.estimate_us, device.caps) for dispatch in plan._dispatches)


def _with_measured_rate(device: "Device", request: Request, kernel: str) -> Plan:
    if slowness := start(_slowness_of, device, kernel).result():
        with device._lock:
            known = dict(device.caps.slowness) | {kernel: slowness}
            device._caps = dataclasses.replace(device.caps, slowness=tuple(known.items()))
    return plan_of(device, request)


def _slowness_of(device: "Device", kernel: str) -> float | None:
    """How many times its estimate the kernel takes. None if this device's limits leave no room to find out."""
    question = question_for(kernel, TIMED_SCALE)
    request = _request_for(kernel, question)
    try:
        estimate_us = sum(dispatch.estimate_us for dispatch in plan_of(device, request)._dispatches)
        return max(round(time_trial_us(device, request, question.inputs) / estimate_us, 1), 1.0)
    except (OutOfMemoryError, UnsupportedError):
        return None


def _record(device: "Device", kernel: str, fault: str | None) -> None:
    with device._lock:
        if fault is None or kernel in device._verdicts:
            return
        known = device._verdicts | {kernel: not fault}
        # In this order, so that no thread sees the verdict before it holds.
        device._caps = dataclasses.replace(device.caps, failed_kernels=verdicts.failures(known))
        device._verdicts = known
        if fault:
            device._programs = {}  # some may date from when the check had no room to run
    verdicts.save(device.caps, kernel, not fault)
    if fault:
        warn(
            f"vkgemm: {kernel} {fault} on {device.caps.name} ({device.caps.driver}), so it is not used "
            f"again. Please report it. To check again, delete {verdicts.file_path(device.caps)}"
        )


def _fault_of(device: "Device", kernel: str) -> str | None:
    """What is wrong with the kernel: "" if nothing, and None if this device's limits leave no room to find out."""
    question = question_for(kernel)
    request = _request_for(kernel, question)
    try:
        (output,) = plan_of(device, request)._outputs
        blank = np.full(output.shape, np.nan, ELEMENT_TYPES[output.type])
        error = question.error_of(run_trial(device, request, question.inputs, blank))
    except (OutOfMemoryError, UnsupportedError):
        return None
    except DeviceLostError:
        raise
    except VkgemmError as failure:
        device._ready()
        return f"failed ({failure})"
    return "" if error <= question.tolerance else f"gave a wrong result (a relative error of {error:.1e})"


def _request_for(kernel: str, question: Question) -> Request:
    layouts = [None if value is None else HostData(kernel, value).layout for value in question.inputs]
    return Request(question.planner, (*layouts, None, False, question.options), (("kernel", kernel), ("splits", 1)))
