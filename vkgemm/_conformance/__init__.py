"""The conformance suite, which `vkgemm check` and pytest both run. docs/conformance.md describes it."""

from vkgemm._conformance import (
    adamw,
    arrays,
    attention,
    attention_backward,
    attention_hidden,
    attention_options,
    attention_ranges,
    conv,
    delta_backward,
    elementwise,
    embedding,
    experts,
    gated_norm,
    groups,
    kv_cache,
    kv_steps,
    limits,
    linear,
    linear_arguments,
    linear_ranges,
    matmul,
    merge_attention,
    paged,
    recurrent,
    rms_norm,
    rope,
    rotate,
    routers,
    sampling,
    scaled_mm,
    selection,
    windows,
)
from vkgemm._conformance.case import Case, Result
from vkgemm._conformance.general import chains, indexing, lines
from vkgemm._conformance.runner import default_jobs, run_cases

__all__ = ["Case", "Result", "all_cases", "default_jobs", "run_cases"]

_PRODUCTS = (linear, linear_ranges, linear_arguments, groups, matmul, experts, scaled_mm, conv)
_ATTENTION = (
    attention,
    attention_options,
    attention_ranges,
    attention_hidden,
    merge_attention,
    kv_cache,
    kv_steps,
    paged,
)
_SMALL = (rms_norm, gated_norm, rope, rotate, elementwise, embedding, selection, routers, sampling, adamw, windows)
_BACKWARD = (attention_backward, delta_backward)
_FAMILIES = (limits, *_PRODUCTS, *_ATTENTION, *_BACKWARD, recurrent, *_SMALL, chains, lines, indexing, arrays)


def all_cases() -> list[Case]:
    """Every case on every path. No data is made until a case runs."""
    return [case for family in _FAMILIES for case in family.cases()]
