"""`gated_delta_rule` as dispatches: of a scan, or of chunks where the matrix units are faster."""

from typing import NamedTuple

from vkgemm._core.caps import Caps
from vkgemm._core.errors import UnsupportedError
from vkgemm._plan.checks import check_floats, result_layout
from vkgemm._plan.copy import deliver
from vkgemm._plan.layout import Layout
from vkgemm._plan.plan import INDEXED_BYTES, Builder, Operand, Plan, bucket, ceil_div
from vkgemm._plan.recurrent.delta_chunks import Chunks, Rule, add_chunks, chunks_for, chunks_rejection
from vkgemm._plan.recurrent.scan import LONGEST_LINE, Scan, scan_for
from vkgemm._plan.recurrent.sequences import (
    Bounds,
    by_tokens,
    check_state,
    count_sequences,
    has_aligned_tokens,
    lower_bounds,
    staging_for,
    token_arguments,
    type_constants,
)
from vkgemm._plan.selection import Family

OP = "gated_delta_rule"
KERNELS = {"coopmat": "delta_chunks", "plain": "delta_rule"}


class Options(NamedTuple):
    scale: float | None = None
    normalizes: bool = False
    path: str | None = None


class Problem(NamedTuple):
    batch: int
    sequences: int
    tokens: int
    heads: int
    dk: int
    dv: int
    has_aligned_state: bool

    @property
    def tuning_key(self) -> str:
        return f"DeltaRule{tuple(self)}"


class Candidate(NamedTuple):
    path: str
    kernel: str
    tiling: Scan | Chunks
    splits: int = 1

    def __str__(self) -> str:
        return self.kernel


def _rejection(problem: Problem, caps: Caps, path: str) -> str | None:
    if path != "coopmat":
        return None if path in KERNELS else "the delta rule has no such kernel"
    return chunks_rejection(caps, problem.dk, problem.dv) if problem.has_aligned_state else "the state is not aligned"


def _candidates(problem: Problem, caps: Caps, path: str) -> list[Candidate]:
    tiling = chunks_for(caps, problem.dk) if path == "coopmat" else scan_for(caps, problem.dk)
    return [Candidate(path, KERNELS[path], tiling)] if tiling else []


def _estimate_us(problem: Problem, caps: Caps, candidate: Candidate) -> float:
    (batch, sequences, tokens, heads, dk, dv, _), tiling = problem, candidate.tiling
    if isinstance(tiling, Chunks):
        return tiling.estimate_us(caps, batch, sequences, tokens, heads, dk, dv)
    return tiling.estimate_us(caps, heads * ceil_div(dv, tiling.columns), batch, sequences, tokens)


DELTA_RULE = Family(_rejection, _candidates, _estimate_us)


def plan_delta_rule(
    caps: Caps,
    q: Layout,
    k: Layout,
    v: Layout,
    g: Layout,
    beta: Layout,
    state: Layout,
    offsets: Layout | None,
    lengths: Layout | None,
    out: Layout | None,
    overlapping: bool,
    options: Options,
) -> Plan:
    _check_operands(q, k, v, g, beta)
    dk, (heads, dv) = q.shape[3], v.shape[2:]
    check_state(OP, state, (count_sequences(OP, q.shape, offsets, lengths), heads, dk, dv))
    builder = Builder(OP, caps, inputs=8)
    result = builder.output(result_layout(OP, v.shape, v.type, out))
    if v.size:
        staged, bounds = staging_for(builder, result, overlapping), lower_bounds(builder, q.shape, 6, offsets, lengths)
        queries, keys, values, decays, rates = (
            by_tokens(builder, Operand(slot, each)) for slot, each in enumerate((q, k, v, g, beta))
        )
        scale = dk**-0.5 if options.scale is None else options.scale
        rule = Rule(
            queries, keys, values, decays, rates, Operand(5, state), staged or result, scale, options.normalizes
        )
        add_delta_rule(builder, rule, bounds, options.path)
        deliver(builder, staged, result)
    return builder.plan


def add_delta_rule(builder: Builder, rule: Rule, bounds: Bounds, path: str | None) -> None:
    key_heads, (_, heads, dk, dv) = rule.q.layout.shape[2], rule.state.layout.shape
    is_aligned = not rule.state.layout.misalignment
    problem = Problem(bounds.batch, bounds.sequences, bucket(bounds.tokens), heads, dk, dv, is_aligned)
    tiling = builder.choose(DELTA_RULE, problem, path).tiling
    if isinstance(tiling, Chunks):
        add_chunks(builder, tiling, rule, bounds)
        return
    operands = {"q": rule.q, "k": rule.k, "v": rule.v, "g": rule.g, "beta": rule.beta}
    constants = type_constants(**operands, y=rule.y) | {"KEY_HEADS": key_heads, "VALUE_HEADS": heads, "DV": dv}
    constants |= {"NORMALIZES": rule.normalizes, "ALIGNED": dk % 4 == 0 and all(map(has_aligned_tokens, rule[:2]))}
    arguments = token_arguments(operands) | {"state": rule.state.write(), "y": rule.y.write(), "scale": rule.scale}
    tiling.dispatch(builder, "delta_rule", heads * ceil_div(dv, tiling.columns), bounds, constants, arguments)


def _check_operands(q: Layout, k: Layout, v: Layout, g: Layout, beta: Layout) -> None:
    check_floats(OP, q=q, k=k, v=v, g=g, beta=beta)
    if len(q.shape) != 4 or len(v.shape) != 4 or q.shape != k.shape or q.shape[:2] != v.shape[:2] or not q.shape[3]:
        raise ValueError(
            f"{OP}: q {q.shape} and k {k.shape} must both be [b, t, hk, dk], and v {v.shape} must be [b, t, hv, dv]"
        )
    (key_heads, dk), (heads, dv) = q.shape[2:], v.shape[2:]
    check_heads(OP, key_heads, heads, dk, dv)
    if not g.shape == beta.shape == v.shape[:3]:
        raise ValueError(f"{OP}: g {g.shape} and beta {beta.shape} must both have shape {v.shape[:3]}")


def check_heads(op: str, key_heads: int, heads: int, dk: int, dv: int) -> None:
    if not key_heads or heads % key_heads:
        raise ValueError(f"{op}: v's {heads} heads must be a multiple of k's {key_heads}")
    if dk > LONGEST_LINE:
        raise UnsupportedError(f"{op}: dk can be at most {LONGEST_LINE}, not {dk}")
    if 4 * max(heads * dk, heads * dv, dk * dv) > INDEXED_BYTES:
        raise UnsupportedError(f"{op}: {heads:,} heads of {dk} by {dv:,} are past the kernels' 32 bits; split them")
