"""Runs inside a driver's process, which serves one GPU. It prints a line of JSON before and after each compilation."""

import json
import re
import sys

from tests.compilers import loops, main_kernels
from tests.compilers.compiler import Compiler, lane_values
from tests.compilers.configurations import configurations, kernel_of, runnable_kernels
from tests.support.specialized import Specialized
from vkgemm._plan.plan import round_up

AMD_SPILLS = ("Spilled VGPRs", "Spilled SGPRs", "Scratch size")
SHARED_GRANULE = 1024


def compile_all(family, lanes, every_format, match):
    compiler = Compiler(family, lanes)
    wanted = configurations(compiler.caps, every_format)
    for kernel in runnable_kernels(compiler.caps) - {kernel_of(dispatch.module) for dispatch in wanted.values()}:
        _tell(name=kernel, faults=["no problem in tests/compilers/configurations.py uses this kernel"])
    judge = _judge_intel if compiler.family.intel else _judge_amd
    for name, dispatch in wanted.items():
        if re.search(match, name):
            _tell(name=name)
            _tell(name=name, **judge(compiler, dispatch))


def _judge_amd(compiler, dispatch):
    statistics, _, seconds, faults = compiler.compile(dispatch)
    faults += [f"{spill}: {statistics[spill]}" for spill in AMD_SPILLS if statistics[spill]]
    if statistics["LDS size"] > round_up(declared := Specialized(dispatch).shared_bytes(), SHARED_GRANULE):
        faults.append(f"takes {statistics['LDS size']} bytes of shared memory, but declares {declared}")
    figures = f"{statistics['LDS size']} bytes shared, {statistics['Subgroups per SIMD']} waves"
    return {"faults": faults, "registers": statistics["Pre-Sched VGPRs"], "seconds": seconds, "figures": figures}


def _judge_intel(compiler, dispatch):
    """Intel has half of AMD's registers, so a spill outside the main loop is let pass."""
    statistics, _, seconds, faults = compiler.compile(dispatch)
    if statistics["Spills"] or statistics["Scratch Memory Size"]:
        assembly = compiler.compile(dispatch, with_assembly=True).assembly
        if messages := loops.count("anv", loops.main_loop("anv", assembly))["scratch"]:
            faults.append(f"{messages} loads and stores of spilled registers in its main loop")
    figures = f"{statistics['Workgroup Memory Size']} bytes shared, {statistics['Spills']} spills"
    return {"faults": faults, "registers": lane_values(statistics), "seconds": seconds, "figures": figures}


def _tell(**facts):
    print(json.dumps(facts), flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case [family, "record"]:
            _tell(**Compiler(family).caps.to_json())
        case [family, "loops"]:
            for row in main_kernels.rows(Compiler(family)):
                _tell(**row)
        case [family, lanes, scope, match]:
            compile_all(family, int(lanes), scope == "all", match)
