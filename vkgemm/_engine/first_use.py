"""Checks each kernel against a known answer before a call first relies on it, since drivers can lie.

Before a kernel's first long dispatch it is timed too, since estimates can be far out and Windows has a watchdog.
"""

import dataclasses
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from vkgemm._cache import verdicts
from vkgemm._core.dtypes import ELEMENT_TYPES
from vkgemm._core.errors import DeviceLostError, OutOfMemoryError, UnsupportedError, VkgemmError
from vkgemm._core.modules import own_modules
from vkgemm._core.warn import warn
from vkgemm._engine.launch import Request, plan_of
from vkgemm._engine.program import Program
from vkgemm._engine.self_test_cases import PREPARING, PROBING, question_for
from vkgemm._engine.threads import start
from vkgemm._engine.trial import run_trial, time_trial_us
from vkgemm._plan.layout import Layout
from vkgemm._plan.plan import Plan, is_long

if TYPE_CHECKING:
    from vkgemm._engine.device import Device

TIMED_SCALE = 6  # about 2 GFLOP


def checked_plan(device: "Device", request: Request) -> Plan:
    """The best plan whose kernels are all known to work. It raises if the call has no such plan."""
    plan = plan_of(device, request)
    kernels = kernels_of(plan)
    checks = {kernel: start(_fault_of, device, kernel) for kernel in kernels if kernel not in device._verdicts}
    if checks:
        with suppress(VkgemmError):  # it comes again later, unless the kernel is dropped
            Program(plan, device._executor.context.pipelines)
    for kernel, check in checks.items():
        _record(device, kernel, check.result())
    if failed := [kernel for kernel in kernels if kernel in device.caps.failed_kernels]:
        if kernels_of(plan_of(device, request)) != kernels:
            return checked_plan(device, request)
        raise UnsupportedError(
            f"{plan._operation} needs the kernel {failed[0]}, which failed its first-use check on {device.caps.name} "
            f"({device.caps.driver}). Try another driver, or delete {verdicts.file_path(device.caps)} to check again"
        )
    untimed = _untimed_kernel(device, plan)
    return _with_measured_rate(device, request, untimed) if untimed else plan


def is_checked(device: "Device", plan: Plan) -> bool:
    """Whether `checked_plan` would give it at once."""
    return all(map(device._verdicts.get, kernels_of(plan))) and not _untimed_kernel(device, plan)


def kernels_of(plan: Plan) -> list[str]:
    """Those that have a check of their own. A user's kernel has none."""
    modules = (dispatch.module for dispatch in plan._every_dispatch if dispatch.module not in own_modules)
    return sorted({module.partition(".")[0] for module in modules} - PREPARING - PROBING)


def _untimed_kernel(device: "Device", plan: Plan) -> str | None:
    """The chosen kernel, if it has a long dispatch here and has not been timed."""
    if plan._choice is None or (kernel := plan._choice.candidate.kernel) in dict(device.caps.slowness):
        return None
    return kernel if any(is_long(dispatch.estimate_us, device.caps) for dispatch in plan._dispatches) else None


def _with_measured_rate(device: "Device", request: Request, kernel: str) -> Plan:
    if slowness := start(_slowness_of, device, kernel).result():
        with device._lock:
            known = dict(device.caps.slowness) | {kernel: slowness}
            device._caps = dataclasses.replace(device.caps, slowness=tuple(known.items()))
    return plan_of(device, request)


def _slowness_of(device: "Device", kernel: str) -> float | None:
    """How many times its estimate the kernel takes. None if this device's limits leave no room to find out."""
    question = question_for(kernel, TIMED_SCALE)
    request = question.request()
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
    request = question.request()
    try:
        plan = plan_of(device, request)
        operands = (*question.inputs, *map(_blank, plan._outputs))
        read = (*range(len(question.inputs), len(operands)), *question.updated)
        # Zeros, so that a table which a pass fails to write sends the next kernel nowhere.
        scratch = (np.zeros(size, np.uint8) for size in plan._scratch_bytes)
        error = question.error_of(run_trial(device, request, (*operands, *scratch), read))
    except (OutOfMemoryError, UnsupportedError):
        return None
    except DeviceLostError:
        raise
    except VkgemmError as failure:
        device._ready()
        return f"failed ({failure})"
    return "" if error <= question.tolerance else f"gave a wrong result (a relative error of {error:.1e})"


def _blank(layout: Layout) -> NDArray[np.generic]:
    """NaN, or -1 for integers, so that an element which is not written is wrong."""
    return np.full(layout.nbytes, 0xFF, np.uint8).view(ELEMENT_TYPES[layout.type]).reshape(layout.shape)
