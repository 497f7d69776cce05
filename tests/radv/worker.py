"""Runs inside RADV's process, which serves one GPU. It prints a line of JSON before and after each compilation."""

import json
import sys

from tests.radv.compiler import Compiler
from tests.radv.configurations import configurations, kernel_of, runnable_kernels
from tests.support.specialized import Specialized
from vkgemm._plan.plan import round_up

SPILLS = ("Spilled VGPRs", "Spilled SGPRs", "Scratch size")
SHARED_GRANULE = 1024


def compile_all(family, lanes, every_format):
    compiler = Compiler(family, lanes)
    wanted = configurations(compiler.caps, every_format)
    for kernel in runnable_kernels(compiler.caps) - {kernel_of(dispatch.module) for dispatch in wanted.values()}:
        _tell(name=kernel, faults=["no problem in tests/radv/configurations.py uses this kernel"])
    for name, dispatch in wanted.items():
        _tell(name=name)
        statistics, errors = compiler.compile(dispatch)
        spills = [f"{spill}: {statistics[spill]}" for spill in SPILLS if statistics[spill]]
        if statistics["LDS size"] > round_up(declared := Specialized(dispatch).shared_bytes(), SHARED_GRANULE):
            errors.append(f"takes {statistics['LDS size']} bytes of shared memory, but declares {declared}")
        figures = {"registers": "Pre-Sched VGPRs", "shared": "LDS size", "waves": "Subgroups per SIMD"}
        _tell(name=name, faults=errors + spills, **{key: statistics[figure] for key, figure in figures.items()})


def _tell(**facts):
    print(json.dumps(facts), flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case [family, "record"]:
            _tell(**Compiler(family).caps.to_json())
        case [family, lanes, scope]:
            compile_all(family, int(lanes), scope == "all")
