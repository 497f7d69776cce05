"""`attention` and `merge_attention`."""

from typing import Any

from vkgemm._engine.host import HostData
from vkgemm._ops.call import Call, as_indices, operation, require, shape_of
from vkgemm._plan.attention.arguments import parse_options
from vkgemm._plan.attention.calls import plan_attention, plan_merge


@operation
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: float | None = None,
    mask: Any = None,
    causal: bool | str = False,
    window: tuple[int | None, int | None] | None = None,
    kv_lengths: Any = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    return_lse: bool = False,
    out: Any = None,
    path: str | None = None,
) -> Call:
    """`softmax(q @ k.T * scale) @ v` for q `[b, hq, lq, d]`, k `[b, hkv, lk, d]` and v `[b, hkv, lk, dv]`.

    The scores are never stored. With `return_lse`, the result is a pair: the output, and its log-sum-exp.
    """
    require("attention", q=q, k=k, v=v)
    options = parse_options(scale, softcap, causal, window, return_lse, path)
    kv_lengths = as_indices("attention", kv_lengths)
    call = Call("attention", plan_attention, (q, k, v, mask, kv_lengths, alibi_slopes, sinks), out, options)
    _, keys, _, _, lengths, *_ = call.inputs
    shape = shape_of(keys)
    if isinstance(lengths, HostData) and len(shape) == 4 and ((lengths.data < 0) | (lengths.data > shape[2])).any():
        raise ValueError(f"attention: kv_lengths must lie in 0..{shape[2]} for k {shape}, not {lengths.data}")
    return call


@operation
def merge_attention(out_a: Any, lse_a: Any, out_b: Any, lse_b: Any) -> Call:
    """The output and log-sum-exp of attention over two sets of keys, from those of each set."""
    require("merge_attention", out_a=out_a, lse_a=lse_a, out_b=out_b, lse_b=lse_b)
    return Call("merge_attention", plan_merge, (out_a, lse_a, out_b, lse_b), None, None)
