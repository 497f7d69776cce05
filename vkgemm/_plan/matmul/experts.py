"""`moe_linear`: the dense product kernels, with each row sent to its expert's weights."""

import math

from vkgemm._core.caps import Caps
from vkgemm._core.dtypes import SHADER_TYPES
from vkgemm._core.errors import UnsupportedError
from vkgemm._plan.checks import broadcasts_to, check_floats, check_integers, result_layout
from vkgemm._plan.column_order import in_stored_order
from vkgemm._plan.copy import contiguous_as, deliver, padded_copy, rows_are_aligned
from vkgemm._plan.layout import Layout, Shape, contiguous
from vkgemm._plan.loops import check_turns
from vkgemm._plan.matmul.calls import Options, epilogue_rows, target_rows
from vkgemm._plan.matmul.choice import PRODUCTS
from vkgemm._plan.matmul.lowering import SUM_THREADS, Epilogue, multiply
from vkgemm._plan.matmul.problem import Problem
from vkgemm._plan.matmul.routing import Mode, Routing, choose_experts
from vkgemm._plan.matmul.rows import Rows, view_as_rows
from vkgemm._plan.plan import LAUNCH_US, Builder, Operand, Plan, ceil_div, round_up
from vkgemm._plan.rates import rates_of
from vkgemm._plan.rowwise.router import MOST_EXPERTS
from vkgemm._plan.selection import least_estimate_us

WEIGHING_US = 1.5 * LAUNCH_US
MOST_WEIGHED_TOKENS = 4  # each workgroup gates all of a token's rows, which soon costs more than the second pass
SORTING_US = 4 * LAUNCH_US  # the routing pass, and the narrowing pass that it makes necessary


def plan_moe(
    caps: Caps,
    x: Layout,
    w: Layout,
    ids: Layout,
    weights: Layout | None,
    bias: Layout | None,
    residual: Layout | None,
    norm: Layout | None,
    gate: Layout | None,
    out: Layout | None,
    overlapping: bool,
    options: Options,
) -> Plan:
    scores = ids if options.top else None
    if scores:
        _check_scores(w, scores, options.top)
        ids = contiguous("I32", (scores.shape[0], options.top))
    _check(x, w, ids, weights, options)
    (tokens, top), (experts, n, k) = ids.shape, w.shape
    shape = (tokens, n) if weights else (tokens, top, n)
    _check_epilogue(w, weights, bias, residual, shape)
    prologue = options.prologue("moe_linear", x, norm and Operand(6, norm), gate and Operand(7, gate))
    builder = Builder("moe_linear", caps, inputs=8)
    result = builder.output(result_layout("moe_linear", shape, x.type, out, options.out_dtype))
    if not result.layout.size:
        return builder.plan

    y, staged = target_rows(builder, result, math.prod(shape[:-1]), n, overlapping)
    shares = weights and contiguous_as(builder, Operand(3, weights), weights.type)
    added = residual and epilogue_rows(builder, Operand(5, residual.broadcast(shape)), tokens, n)
    problem = options.relaxed(Problem(1, n, k, x.type, w.type, tokens * top, w_transposed=w.transposed))
    routing = Routing(Mode.BY_PAIR, tokens * top, top if len(x.shape) == 2 else 1, top=top)
    if scores:
        routing = routing._replace(scores=Operand(2, scores))
        routing = choose_experts(builder, routing) if shares else routing
    else:
        routing = routing._replace(routes=contiguous_as(builder, Operand(2, ids), "I32"))
    if top:
        source, rows = Operand(0, x), math.prod(x.shape[:-1])
        lying = view_as_rows(source, rows, 1) if k and not w.reordered else None
        if prologue and not (lying and lying.batches == rows and prologue.suits_a_kernel(x)):
            source, prologue = prologue.applied(builder, source), None
            problem = problem._replace(x_type="F32")
        x_rows = _rows(builder, in_stored_order(builder, Operand(1, w), source), rows, 1)._replace(prologue=prologue)
        stored = w.swapped() if w.transposed else w
        w_rows = _rows(builder, Operand(1, stored), experts, stored.shape[1])._replace(batches=experts)
        biases = bias and contiguous_as(builder, Operand(4, bias), bias.type)
        if shared := _shared_problem(problem, experts, caps):
            problem, routing = shared, routing._replace(mode=Mode.SORTED)
        elif shares and len(x.shape) == 3 and (weighed := _weighed_problem(builder, problem, top, options.path)):
            problem, routing = weighed, routing._replace(mode=Mode.WEIGHED, weights=shares)
            x_rows = x_rows._replace(height=top, batches=tokens, batch_rows=top * x_rows.batch_rows)
    target = Epilogue(y, residual=added)
    if shares and not problem.weighed:
        padded = builder.scratch("F32", (tokens * top, round_up(n, 4)))
        target = Epilogue(padded.viewed(padded.layout._replace(shape=(tokens * top, n))))
    if top:
        multiply(builder, problem, x_rows, w_rows, target._replace(bias=biases), options.path, routing)
    if shares and not problem.weighed:
        assert routing.routes
        _weigh(builder, target.y, shares, routing.routes, experts, Epilogue(y, residual=added))
    deliver(builder, staged, result)
    return builder.plan


def _check_scores(w: Layout, scores: Layout, top: int) -> None:
    check_floats("moe_linear", expert_ids=scores)
    if len(scores.shape) != 2 or scores.shape[1:] != w.shape[:1] or top > scores.shape[1]:
        raise ValueError(
            f"moe_linear: with top = {top}, expert_ids {scores.shape} must be scores [t, e] for w {w.shape} [e, n, k], "
            "and e at least top"
        )
    if scores.shape[1] > MOST_EXPERTS:
        raise UnsupportedError(f"moe_linear: top can choose among at most {MOST_EXPERTS} experts")


def _check(x: Layout, w: Layout, ids: Layout, weights: Layout | None, options: Options) -> None:
    options.check("moe_linear")
    check_floats("moe_linear", x=x, weights=weights, w=None if w.quantized else w)
    check_integers("moe_linear", expert_ids=ids)
    if len(w.shape) != 3 or len(ids.shape) != 2 or not w.shape[0] or x.shape[:-1] not in (ids.shape[:1], ids.shape):
        raise ValueError(
            f"moe_linear: x {x.shape} must be [t, k] or [t, top, k], w {w.shape} [e, n, k] with e at least 1, and "
            f"expert_ids {ids.shape} [t, top]"
        )
    if w.transposed and w.reordered:
        raise UnsupportedError("moe_linear: weights whose columns are stored in another order cannot be transposed")
    if x.shape[-1] != w.shape[2]:
        mend = "; w looks transposed: pass w.transpose(0, 2, 1)" * (x.shape[-1] == w.shape[1])
        raise ValueError(f"moe_linear: x {x.shape} and w {w.shape} must end in the same k, with w as [e, n, k]{mend}")
    if weights and weights.shape != ids.shape:
        raise ValueError(f"moe_linear: weights {weights.shape} must have the shape of expert_ids, {ids.shape}")


def _check_epilogue(
    w: Layout, weights: Layout | None, bias: Layout | None, residual: Layout | None, shape: Shape
) -> None:
    check_floats("moe_linear", bias=bias, residual=residual)
    if bias and bias.shape != w.shape[:2]:
        raise ValueError(f"moe_linear: bias must have shape {w.shape[:2]} for w {w.shape}, not {bias.shape}")
    if bias and not w.shape[2]:
        raise UnsupportedError("moe_linear: a bias needs k of at least 1")
    if residual and not weights:
        raise ValueError("moe_linear: residual is added to the weighted sum, so it needs weights")
    if residual and not broadcasts_to(residual.shape, shape):
        raise ValueError(f"moe_linear: residual {residual.shape} does not broadcast to the result's {shape}")


def _shared_problem(by_pair: Problem, experts: int, caps: Caps) -> Problem | None:
    """The problem that sorting would leave under random routing, if it saves more reading than it costs."""
    pairs = by_pair.batches
    used = round(experts * (1 - (1 - 1 / experts) ** pairs))
    expert_us = by_pair.n * by_pair.k * by_pair.bytes_per_weight / rates_of(caps).memory_bytes
    if (pairs - used) * expert_us < SORTING_US and pairs <= 4 * experts and not by_pair.w_transposed:
        return None
    # A tile should hold most experts' rows, so it is chosen for a count somewhat above the mean.
    mean = pairs / used
    return by_pair._replace(m=math.ceil(mean + math.sqrt(mean) / 2), batches=used, gathered=True)


def _weighed_problem(builder: Builder, by_pair: Problem, top: int, path: str | None) -> Problem | None:
    """The problem in which the product itself adds up each token's pairs, if that is quicker than a second pass."""
    if builder.for_any_size or not by_pair.k or by_pair.batches > MOST_WEIGHED_TOKENS * top:
        return None
    weighed = by_pair._replace(m=top, batches=by_pair.batches // top, weighed=True)
    joined_us, apart_us = (least_estimate_us(PRODUCTS, each, builder.caps, path) for each in (weighed, by_pair))
    return weighed if joined_us < apart_us + WEIGHING_US else None


def _rows(builder: Builder, operand: Operand, batches: int, height: int) -> Rows:
    layout = operand.layout
    rows = view_as_rows(operand, batches, height) if layout.quantized or rows_are_aligned(layout) else None
    if rows is None and layout.quantized:
        raise ValueError(f"moe_linear: the rows of each expert in w {layout.shape} must be neighbours; upload a copy")
    if not layout.size:
        return Rows(operand.viewed(contiguous(layout.type, layout.shape)), height, 0, 0)
    rows = rows or view_as_rows(padded_copy(builder, operand), batches, height)
    assert rows is not None
    return rows


def _weigh(
    builder: Builder, products: Operand, weights: Operand, ids: Operand, experts: int, epilogue: Epilogue
) -> None:
    (tokens, top), n = weights.layout.shape, products.layout.shape[1]
    check_turns(builder, top, f"{top:,} experts for each token")
    constants = epilogue.constants() | {"WEIGHT_TYPE": SHADER_TYPES[weights.layout.type]}
    constants["IN_FLIGHT"] = max(count for count in range(1, 11) if top % count == 0)
    arguments = epilogue.arguments() | {
        "products": products.read(),
        "weights": weights.read(),
        "ids": ids.read(),
        "experts": experts,
        "tokens": tokens,
        "top": top,
        "n": n,
    }
    builder.dispatch("weigh_experts", SUM_THREADS, ceil_div(tokens * ceil_div(n, 4), SUM_THREADS), constants, arguments)
