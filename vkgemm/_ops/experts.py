"""`moe_route` and `moe_linear`."""

from typing import Any

from numpy.typing import ArrayLike

from vkgemm._engine.split_array import SplitArray
from vkgemm._ops.call import Call, as_indices, check_host_ids, operation, require
from vkgemm._ops.split_weights import ExpertsByParts
from vkgemm._plan.checks import real_number, whole_number
from vkgemm._plan.matmul.calls import Options
from vkgemm._plan.matmul.experts import plan_moe
from vkgemm._plan.rowwise.elementwise import LARGEST_EPS
from vkgemm._plan.rowwise.router import MOST_EXPERTS, Router, plan_route

RESIDUAL_SLOT = 5


@operation
def moe_route(
    logits: ArrayLike,
    k: int,
    *,
    scoring: str = "softmax",
    bias: ArrayLike | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    group_top: int = 2,
    normalize: bool = True,
    eps: float = 0.0,
    scale: float = 1.0,
    expert_scales: ArrayLike | None = None,
) -> Call:
    """The pair (weights, ids), each `[..., k]`, of each token's best experts by logits `[..., experts]`.

    `bias` is added to the scores only for the choice. With `groups`, that is made within the `top_groups` whose
    `group_top` best add up to most. The weights are the scores, over their sum plus `eps` if `normalize`, times
    `scale` and each one's own of `expert_scales`.
    """
    op = "moe_route"
    require(op, logits=logits)
    groups = whole_number(op, "groups", groups, 1, MOST_EXPERTS)
    router = Router(
        whole_number(op, "k", k, 1, MOST_EXPERTS),
        scoring,
        groups,
        groups if top_groups is None else whole_number(op, "top_groups", top_groups, 1, groups),
        whole_number(op, "group_top", group_top, 1, 2),
        bool(normalize),
        real_number(op, "eps", eps, 0),
        real_number(op, "scale", scale, -3e38),
    )
    return Call(op, plan_route, (logits, bias, expert_scales), None, router)


@operation
def moe_linear(
    x: Any,
    w: Any,
    expert_ids: Any,
    *,
    top: int | None = None,
    weights: Any = None,
    bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    norm: ArrayLike | None = None,
    norm_eps: float = 1e-5,
    gate: ArrayLike | None = None,
    gate_activation: str = "silu",
    out: Any = None,
    out_dtype: Any = None,
    accumulate: str = "float32",
    path: str | None = None,
) -> Call:
    """`x[t] @ w[expert_ids[t, j]].T`, as `[t, top, n]`; with `weights` `[t, top]`, their weighted sum `[t, n]`.

    x is `[t, k]`, or `[t, top, k]` with a row for each of a token's experts. w is `[e, n, k]`, dense or quantized.
    It may be the `mT` of quantized weights, as in a backward pass.
    `bias` is `[e, n]`, and `residual` is added to the weighted sum. `norm` and `gate` are as for `linear`.
    With `top`, `expert_ids` is instead a router's scores `[t, e]`, and each token takes that many of the best.
    """
    require("moe_linear", x=x, w=w, expert_ids=expert_ids)
    count = 0 if top is None else whole_number("moe_linear", "top", top, 1, MOST_EXPERTS)
    if count and type(w) is SplitArray:  # no part has all the experts
        expert_ids, count = moe_route(expert_ids, count)[1], 0
    ids = expert_ids if count else as_indices("moe_linear", expert_ids)
    kind = ExpertsByParts if type(w) is SplitArray else Call
    eps = 0.0 if norm is None else real_number("moe_linear", "norm_eps", norm_eps, 0, LARGEST_EPS)
    options = Options(out_dtype, accumulate, path, None, eps, gate_activation, top=count)
    call = kind(
        "moe_linear", plan_moe, (x, w, ids, weights, bias, residual, norm, gate), out, options, (RESIDUAL_SLOT,)
    )
    if not count:
        check_host_ids("moe_linear", "expert_ids", call.inputs[2], call.inputs[1], rank=3)
    return call
