"""`moe_linear`."""

from typing import Any

from vkgemm._engine.split_array import SplitArray
from vkgemm._ops.call import Call, as_indices, check_host_ids, operation, require
from vkgemm._ops.split_weights import ExpertsByParts
from vkgemm._plan.matmul.calls import Options
from vkgemm._plan.matmul.experts import plan_moe


@operation
def moe_linear(
    x: Any,
    w: Any,
    expert_ids: Any,
    *,
    weights: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    accumulate: str = "float32",
    path: str | None = None,
) -> Call:
    """`x[t] @ w[expert_ids[t, j]].T`, as `[t, top, n]`; with `weights` `[t, top]`, their weighted sum `[t, n]`.

    x is `[t, k]`, or `[t, top, k]` with a row for each of a token's experts. w is `[e, n, k]`, dense or quantized.
    """
    require("moe_linear", x=x, w=w, expert_ids=expert_ids)
    ids = as_indices("moe_linear", expert_ids)
    kind = ExpertsByParts if type(w) is SplitArray else Call
    call = kind("moe_linear", plan_moe, (x, w, ids, weights), out, Options(out_dtype, accumulate, path))
    check_host_ids("moe_linear", "expert_ids", call.inputs[2], call.inputs[1], rank=3)
    return call
