"""Keeps calls from waiting for the compiler: a plan that serves any size runs while the best one compiles."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from itertools import starmap
from typing import TYPE_CHECKING, Any, NamedTuple

from vkgemm._core.errors import VkgemmError
from vkgemm._engine.first_use import is_checked
from vkgemm._engine.launch import Request, plan_of, prepare, rehearsed
from vkgemm._engine.program import Program
from vkgemm._engine.threads import start
from vkgemm._plan.plan import Dispatch, Plan
from vkgemm._plan.selection import ANY_SIZE, setting

if TYPE_CHECKING:
    from vkgemm._engine.device import Device

MOST_LOSS_US = 1000.0  # by estimate, in one call; a model makes hundreds, so past this it is quicker to wait
MOST_AT_ONCE = max((os.cpu_count() or 1) // 2, 1)  # plans that compile while no call waits for them


class _Compiling(NamedTuple):
    best: Future[None]
    stand_in: Future[None] | None


class StandIns:
    def __init__(self) -> None:
        self._compiling: dict[Request, _Compiling] = {}
        self._cores = threading.Semaphore(MOST_AT_ONCE)

    @property
    def are_in_use(self) -> bool:
        return not all(each.best.done() for each in list(self._compiling.values()))

    def program_for(self, device: "Device", request: Request) -> Program | None:
        """None if the best plan is ready, or had better be waited for."""
        compiling = self._compiling.get(request) or self._start(device, request)
        if compiling and compiling.stand_in:
            wait([compiling.best, compiling.stand_in], return_when=FIRST_COMPLETED)
            if not compiling.best.done():
                with suppress(VkgemmError):  # the best plan may have no such trouble
                    return prepare(device, request._replace(restriction=ANY_SIZE))
        self._compiling.pop(request, None)
        return None

    def _start(self, device: "Device", request: Request) -> _Compiling | None:
        best, general_request = plan_of(device, request), request._replace(restriction=ANY_SIZE)
        if _is_ready(device, best):
            return None
        try:
            general = plan_of(device, general_request)
        except VkgemmError:
            return None
        for done in [each for each, compiling in list(self._compiling.items()) if compiling.best.done()]:
            self._compiling.pop(done, None)
        stand_in = start(_compile, device, general_request, general)  # for later sizes, even if not for this one
        if _estimate_us(general) - _estimate_us(best) > MOST_LOSS_US:
            compiling = _Compiling(start(_compile, device, request, best), None)
        else:
            compiling = _Compiling(start(self._compile_in_turn, device, request, best), stand_in)
        self._compiling[request] = compiling
        return compiling

    def _compile_in_turn(self, device: "Device", request: Request, plan: Plan) -> None:
        with self._cores:
            if threading.main_thread().is_alive():  # or else it would only hold up the exit
                _compile(device, request, plan)


def compile_ahead(device: "Device", work: Callable[[], object]) -> None:
    """Compile the many kernels of `work` on every core. It must read no result, and write only to new arrays."""
    pipelines, plans = device._ready().context.pipelines, list[Plan]()
    with setting(rehearsed, plans):
        work()
    every = (_pipeline_of(each) for plan in plans for each in plan._every_dispatch)
    waiting = iter({repr(each): each for each in every if not pipelines.has(*each)}.values())
    wait([start(list, starmap(pipelines.get, waiting)) for _ in range(2 * MOST_AT_ONCE)])


def _compile(device: "Device", request: Request, plan: Plan) -> None:
    """The pipelines and the first-use check, side by side. An error comes again when a call needs the plan."""
    pipelines = device._ready().context.pipelines
    missing = [each for each in plan._every_dispatch if not pipelines.has(*_pipeline_of(each))]
    compiling = [start(pipelines.get, *_pipeline_of(dispatch)) for dispatch in missing]
    if not is_checked(device, plan):
        device._checked_plan(request)
    wait(compiling)


def _is_ready(device: "Device", plan: Plan) -> bool:
    pipelines = device._ready().context.pipelines
    return is_checked(device, plan) and all(pipelines.has(*_pipeline_of(each)) for each in plan._every_dispatch)


def _pipeline_of(dispatch: Dispatch) -> tuple[Any, ...]:
    return dispatch.module, dispatch.threads, dispatch.constants, bool(dispatch.part_height), dispatch.lanes


def _estimate_us(plan: Plan) -> float:
    return sum(dispatch.estimate_us for dispatch in plan._dispatches)
