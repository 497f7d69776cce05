"""The one way from a planner to the GPU, and the cache of programs behind it."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from vkgemm._engine.executor import Operand, Result
from vkgemm._engine.program import Program
from vkgemm._engine.trace import forbid_repeats
from vkgemm._plan.plan import Plan
from vkgemm._plan.selection import Restriction, restriction, tuning

if TYPE_CHECKING:
    from vkgemm._engine.device import Device

MOST_PROGRAMS = 4096
# While it is set, a plan that has no program yet is only listed here, and its results hold anything.
rehearsed: ContextVar[list[Plan] | None] = ContextVar("rehearsed", default=None)


class Request(NamedTuple):
    """A plan, named by what makes it. `planner(caps, *arguments)` is a pure function, so this is the cache's key."""

    planner: Callable[..., Plan]
    arguments: tuple[Any, ...]
    restriction: Restriction = ()
    on_trial: bool = False  # the caller judges the result, so the kernel needs no first-use check


def launch(
    device: "Device", request: Request, operands: Sequence[Operand | None], poison: bool = False
) -> list[Result]:
    """Queue the plan, or add it to this thread's capture.

    `operands` are its inputs and then any of its first outputs. The other outputs are allocated and returned.
    """
    return run_program(device, prepare(device, request), operands, poison)


def add_key(device: "Device", key: tuple[object, ...], request: Request) -> None:
    """Give the request's program a second name, unless a stand-in has its place for now."""
    if program := device._programs.get(request):
        device._programs[key] = program


def launch_by_key(device: "Device", key: tuple[object, ...], inputs: tuple[Operand, ...]) -> list[Result] | None:
    """None if no program has that name. Its further inputs are absent."""
    program = device._programs.get(key)
    return run_program(device, program, inputs + (None,) * (program.inputs - len(inputs)), False) if program else None


def run_program(device: "Device", program: Program, operands: Sequence[Operand | None], poison: bool) -> list[Result]:
    with device._lock:
        return device._ready().run(program, operands, poison or device._poison)


def prepare(device: "Device", request: Request) -> Program:
    """Plan and compile, or raise what the planner raises. It takes no lock, so other threads go on working."""
    try:
        return device._programs[request]
    except KeyError:
        pass
    except TypeError:
        plan_of(device, request)  # an option that cannot be hashed is a wrong one, and the planner says which
        raise
    executor = device._ready()
    if (plans := rehearsed.get()) is not None:
        plans.append(plan_of(device, request))
        return Program(replace(plans[-1], _dispatches=[], _derivation=None), executor.context.pipelines)
    # A graph keeps its kernels, and a profile or a check is about the best ones.
    must_wait = device._repeatable or device._poison or request.restriction or request.on_trial
    if not (must_wait or executor.capture() or executor.timelines) and (
        ready := device._stand_ins.program_for(device, request)
    ):
        forbid_repeats()  # or it would stand in for good
        return ready
    plan = plan_of(device, request) if request.on_trial else device._checked_plan(request)
    program = Program(plan, device._executor.context.pipelines)
    if len(device._programs) >= MOST_PROGRAMS:
        device._programs = {}
    device._programs[request] = program
    return program


def is_prepared(device: "Device", request: Request) -> bool:
    return request in device._programs


def plan_of(device: "Device", request: Request) -> Plan:
    def plan() -> Plan:
        restriction.set(request.restriction)
        tuning.set(device._tuned)
        return request.planner(device.caps, *request.arguments)

    return copy_context().run(plan)
