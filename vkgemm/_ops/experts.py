"""`moe_linear`."""

from typing import Any

from vkgemm._host import HostData
from vkgemm._ops.call import Call, operation, require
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
    call = Call("moe_linear", plan_moe, (x, w, expert_ids, weights), out, Options(out_dtype, accumulate, path))
    _, experts, ids, _ = call.inputs
    shape = (experts.layout if isinstance(experts, HostData) else experts).shape
    is_on_host = isinstance(ids, HostData) and ids.layout.type == "I32"
    if is_on_host and len(shape) == 3 and ((ids.data < 0) | (ids.data >= shape[0])).any():
        found = f"{ids.data.min()}..{ids.data.max()}"
        raise ValueError(f"moe_linear: expert_ids must lie in 0..{shape[0] - 1} for w {shape}, not {found}")
    return call
