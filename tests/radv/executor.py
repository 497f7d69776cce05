"""Runs inside RADV's process, with the emulator in the GPU's place. It prints one conformance report."""

import ctypes
import json
import mmap
import re
import sys
import time
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np

import vkgemm as vg
from tests.compilers.configurations import kernel_of, runnable_kernels
from tests.radv import small_shaders
from tests.radv.emulator import Emulator
from tests.radv.executed_cases import conformance_cases, tiling_cases
from tests.radv.machine_code import MESA, keeping_code
from tests.radv.wave import host_bytes
from tests.support.driver_faults import replaced
from vkgemm._cli.check import conformance_report
from vkgemm._conformance import run_cases
from vkgemm._runtime.heaps import Allocation, Heaps
from vkgemm._runtime.recorder import Recorder


def allocate_on_host(heaps, size, *_, **__):
    """A buffer's handle and its device address are both its host address."""
    pages = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    heaps.allocations.add(allocation := Allocation(pages.ctypes.data, [pages], size, pages.ctypes.data))
    return allocation


def fill(_, block, word):
    host_bytes(block.address, block.size).view(np.uint32).fill(word)


def main(family, lanes, match):
    emulator, kernels, executed = Emulator(family, lanes), {}, set()

    def dispatch(pipeline, arguments, grid, reads=(), writes=(), label=None):
        emulator.dispatch(kernels[pipeline], arguments, grid)
        executed.update([kernel_of(label[1])] if label else [])

    # Commands run as they are recorded, so what is later submitted is empty.
    replacements = (
        patch.multiple(
            Heaps,
            allocate=allocate_on_host,
            map=lambda _, allocation: allocation.memories[0][: allocation.size],
            free=lambda heaps, allocation: heaps.allocations.remove(allocation),
        ),
        patch.multiple(
            Recorder,
            dispatch=lambda _, *arguments: dispatch(*arguments),
            copy=lambda _, source, start, target, at, size: ctypes.memmove(target + at, source + start, size),
            fill=fill,
        ),
        replaced("vkCreateComputePipelines", keeping_code(kernels)),
        patch("vkgemm._plan.attention.masks.WORTHWHILE_US", 0),  # or no case would be long enough for that pass
        np.errstate(all="ignore"),
    )
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(replacement)
        device, start = stack.enter_context(vg.Device(subgroup_size=lanes, repeatable=True)), time.monotonic()
        assert MESA in device.caps.driver, f"machine_code.py knows Mesa {MESA}, not {device.caps.driver}"
        stack.enter_context(patch("vkgemm._ops.call.default_device", lambda: device))
        cases = [*small_shaders.cases(dispatch), *conformance_cases(device), *tiling_cases(device)]
        results = run_cases([case for case in cases if re.search(match, case.id)], device, on_result=_tell)
        report = conformance_report(device, results, time.monotonic() - start)
    missed = {kernel for kernel in runnable_kernels(device.caps) - executed if not kernel.startswith("ceiling")}
    facts = {"instructions": emulator.instructions, "kernels": sorted(executed), "kernels_not_run": sorted(missed)}
    print(json.dumps(report | facts))


def _tell(result):
    print(
        f"{sys.argv[1]} at {sys.argv[2]}: {result.case.id} {result.status} {result.seconds:.0f} s {result.reason}",
        file=sys.stderr,
    )


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
