"""The gradients of the gated delta rule."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import vkgemm as vg
from vkgemm._conformance.case import Case, generator
from vkgemm._conformance.expect import F32, FLOATS, expect_close
from vkgemm._conformance.layouts import LAYOUTS, upload
from vkgemm._ops.delta_backward import Operands, gated_delta_rule_backward
from vkgemm._oracle import recurrent, tolerances
from vkgemm._plan.recurrent.delta_backward import OP


class _Problem(NamedTuple):
    tokens: int = 21
    heads: tuple[int, int] = (2, 4)
    sizes: tuple[int, int] = (32, 40)
    normalize_qk: bool = True
    log_decays: tuple[float, ...] = (-1e-3, -0.05, -0.3, -2.0)
    has_d_state: bool = True
    layout: str = "aligned"


_PROBLEMS = {
    "plain": _Problem(),
    "only-the-result": _Problem(has_d_state=False),
    "raw-keys": _Problem(heads=(3, 3), normalize_qk=False),
    "one-token": _Problem(tokens=1),
    "odd-sizes": _Problem(sizes=(7, 5), layout="misaligned"),
    "forgetting": _Problem(log_decays=(-0.1, -200.0)),
    "fast-decay": _Problem(log_decays=(-12.0, -20.0), has_d_state=False),
    "wide": _Problem(tokens=9, heads=(1, 1), sizes=(256, 512)),
    "large": _Problem(tokens=150, sizes=(128, 128)),
    "large-long": _Problem(tokens=4200, heads=(1, 2), sizes=(16, 16)),
}


def cases() -> Iterator[Case]:
    for name, problem in _PROBLEMS.items():
        for format in ("F32", "F16", "BF16") if name in ("plain", "large") else ("F32",):
            run, is_usual = functools.partial(_run, problem, format), (name, format) == ("plain", "F32")
            yield Case(OP, format, name, run, large="large" in name, rare=not is_usual)


def _run(problem: _Problem, format: str, device: vg.Device) -> float:
    rng, (hk, hv), (dk, dv), outer = generator(str(problem)), problem.heads, problem.sizes, (2, problem.tokens)
    q, k = (rng.standard_normal((2, *outer, hk, dk)) * (3 if problem.normalize_qk else dk**-0.5)).astype(FLOATS[format])
    v, dy = rng.standard_normal((2, *outer, hv, dv)).astype(FLOATS[format])
    g, beta = rng.choice(problem.log_decays, (*outer, hv)).astype(F32), rng.random((*outer, hv)).astype(F32)
    g[:, 0] = max(problem.log_decays)  # or the first state may have no gradient that float32 can hold
    state, d_state = rng.standard_normal((2, 2, hv, dk, dv)).astype(F32)
    operands = q, k, v, g, beta, state
    wanted = recurrent.gated_delta_rule_backward(dy, d_state * problem.has_d_state, operands, problem.normalize_qk)
    given = Operands(*(upload(device, each, LAYOUTS[problem.layout]) for each in operands))
    last = upload(device, d_state) if problem.has_d_state else None
    found = gated_delta_rule_backward(upload(device, dy), last, given, problem.normalize_qk)
    # A sequence counts as one row, since a token's gradient may cancel to nothing.
    return max(
        expect_close(ours.numpy().reshape(2, -1), exact.reshape(2, -1), operand.dtype, tolerances.RECURRENCE)
        for ours, exact, operand in zip(found, wanted, operands, strict=True)
    )
