"""`attention` and `merge_attention`."""

from typing import Any

import numpy as np

from vkgemm._engine.array import Array
from vkgemm._engine.host import HostData
from vkgemm._ops.call import Call, as_indices, operation, require
from vkgemm._plan.attention.arguments import check_operands, parse_options
from vkgemm._plan.attention.calls import plan_attention
from vkgemm._plan.attention.merge import plan_merge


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
    block_table: Any = None,
    q_offsets: Any = None,
    ring: bool = False,
    qk_precision: str = "float32",
    return_lse: bool = False,
    out: Any = None,
    path: str | None = None,
) -> Call:
    """`softmax(q @ k.T * scale) @ v` for q `[b, hq, lq, d]`, k `[b, hkv, lk, d]` and v `[b, hkv, lk, dv]`.

    The scores are never stored. With `return_lse`, the result is a pair: the output, and its log-sum-exp.
    With a `block_table`, k and v are pages. With `q_offsets`, the sequences' queries are packed end to end.
    With `ring`, key t lies in row `t % lk`, and `kv_lengths` count all that there have been.
    """
    require("attention", q=q, k=k, v=v)
    options = parse_options(scale, softcap, causal, window, return_lse, path, qk_precision, ring)
    if type(k) is type(v) is Array and (k._buffer, k._offset, k._layout.strides) == (
        v._buffer,
        v._offset,
        v._layout.strides,
    ):
        options = options._replace(values_in_keys=v.shape[-1:] <= k.shape[-1:])
    kv_lengths, block_table, q_offsets = (
        as_indices("attention", each) for each in (kv_lengths, block_table, q_offsets)
    )
    inputs = (q, k, v, mask, kv_lengths, alibi_slopes, sinks, block_table, q_offsets)
    call = Call("attention", plan_attention, inputs, out, options)
    if call.on_host:
        _check_host_counts(call, options.ring)
    return call


def _check_host_counts(call: Call, is_ring: bool) -> None:
    layouts, lengths, offsets = call.request.arguments[: len(call.inputs)], call.inputs[4], call.inputs[8]
    q, k, v, mask, counts, slopes, sinks, table, starts = layouts
    batch, queries = check_operands(q, k, v, mask, counts, slopes, sinks, table, starts, is_ring), q.shape[2]
    if isinstance(lengths, HostData) and lengths.data.size:
        data, keys = lengths.data.astype(np.int64), f"0..{batch.keys} for k {layouts[1].shape}"
        if data.min() < 0 or (data.sum() if batch.has_packed_keys else data.max()) > batch.keys:
            raise ValueError(
                f"attention: kv_lengths{' and their sum' * batch.has_packed_keys} must lie in {keys}, not {data}"
            )
    if isinstance(offsets, HostData) and (np.diff(offsets.data.astype(np.int64), prepend=0, append=queries) < 0).any():
        raise ValueError(f"attention: q_offsets must rise from 0 to at most q's {queries} tokens, not {offsets.data}")


@operation
def merge_attention(out_a: Any, lse_a: Any, out_b: Any, lse_b: Any) -> Call:
    """The output and log-sum-exp of attention over two sets of keys, from those of each set."""
    require("merge_attention", out_a=out_a, lse_a=lse_a, out_b=out_b, lse_b=lse_b)
    return Call("merge_attention", plan_merge, (out_a, lse_a, out_b, lse_b), None, None)
