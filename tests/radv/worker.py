"""Runs inside RADV's process, which serves one GPU. It prints a line of JSON before and after each compilation."""

import json
import sys

from specialized import Specialized

from radv.compiler import Compiler
from radv.configurations import configurations, kernel_of, runnable_kernels
from vkgemm._plan.plan import round_up

SPILLS = ("Spilled VGPRs", "Spilled SGPRs", "Scratch size")
SHARED_GRANULE = 1024


def compile_all(lanes, every_format):
    compiler = Compiler(lanes)
    wanted = configurations(compiler.caps, every_format)
    for kernel in runnable_kernels(compiler.caps) - {kernel_of(dispatch.module) for dispatch in wanted.values()}:
        _tell(name=kernel, faults=["no problem in tests/radv/configurations.py uses this kernel"])
    for name, dispatch in wanted.items():
        _tell(name=name)
        statistics, errors = compiler.compile(dispatch)
        spills = [f"{spill}: {statistics[spill]}" for spill in SPILLS if statistics[spill]]
        if statistics["LDS size"] > round_up(declared := Specialized(dispatch).shared_bytes(), SHARED_GRANULE):
            errors.append(f"takes {statistics['LDS size']} bytes of shared memory, but declares {declared}")
        _tell(name=name, faults=errors + spills, registers=statistics["Pre-Sched VGPRs"], shared=statistics["LDS size"])


def _tell(**facts):
    print(json.dumps(facts), flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["record"]:
            _tell(**Compiler().caps.to_json())
        case [lanes, scope]:
            compile_all(int(lanes), scope == "all")
