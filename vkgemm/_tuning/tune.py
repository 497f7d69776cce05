"""`tune`."""

import numbers
import time
import warnings
from collections.abc import Callable
from typing import Any

from vkgemm._plan.plan import Plan
from vkgemm._tuning.progress import progress_bar
from vkgemm._tuning.search import Search


def tune(op: Callable[..., Any], *args: Any, budget_s: float = 10, **kwargs: Any) -> Plan:
    """Time the ways to run `op(*args, **kwargs)` for up to `budget_s` seconds, and return the plan that it now has.

    The fastest right one is saved for later calls of this size, in this process and others. No argument is written to.
    """
    start = time.monotonic()
    if isinstance(budget_s, bool) or not isinstance(budget_s, numbers.Real):
        raise TypeError(f"tune: budget_s must be a number of seconds, not {budget_s!r}")
    if not float(budget_s) >= 0:
        raise ValueError(f"tune: budget_s must be zero or more seconds, not {budget_s!r}")
    search = Search(op, args, kwargs)
    outcome = search.outcome
    try:
        with progress_bar(f"tuning {outcome.plan._operation}", outcome.candidates, budget_s) as advance:
            search.run(start + float(budget_s), advance)
    finally:
        for message in outcome.warnings:
            warnings.warn(f"tune: {message}", RuntimeWarning, 2)
    if outcome.failure:
        warnings.warn(f"tune: the choice is unchanged, because {outcome.failure}", RuntimeWarning, 2)
    elif outcome.candidates and outcome.time_us is None and budget_s:
        message = f"tune: nothing was saved, because {float(budget_s):g} s ran out before a comparison; raise budget_s"
        warnings.warn(message, RuntimeWarning, 2)
    return outcome.plan
