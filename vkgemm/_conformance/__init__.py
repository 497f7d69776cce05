"""The conformance suite, which `vkgemm check` and pytest both run. docs/conformance.md describes it."""

from vkgemm._conformance import arrays, linear, linear_arguments, linear_ranges, matmul
from vkgemm._conformance.case import Case, Result
from vkgemm._conformance.runner import default_jobs, run_cases

__all__ = ["Case", "Result", "all_cases", "default_jobs", "run_cases"]

_FAMILIES = (linear, linear_ranges, linear_arguments, matmul, arrays)


def all_cases() -> list[Case]:
    """Every case on every path. No data is made until a case runs."""
    return [case for family in _FAMILIES for case in family.cases()]
