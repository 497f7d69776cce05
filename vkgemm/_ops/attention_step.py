"""A cache's append and attention as one dispatch, where that kernel can do all that is asked."""

from collections.abc import Callable, Mapping
from types import NoneType
from typing import NamedTuple, cast

from vkgemm._core.errors import UnsupportedError
from vkgemm._engine.array import Array
from vkgemm._ops.call import Call
from vkgemm._ops.heads import HeadSteps
from vkgemm._plan.attention.arguments import Options, check_ring, parse_options
from vkgemm._plan.attention.step import StepOperands, StepOptions, is_addressable, is_sooner, plan_step, stepping_for
from vkgemm._plan.rowwise.rope import Rotation

_OP = "KVCache.attend"
_OPTIONS = {"scale", "out", "qk_precision", "window", "softcap", "sinks", "mask"}


class Held(NamedTuple):
    """A cache's arrays."""

    k: Array
    v: Array
    lengths: Array
    alarm: Array | None
    arrivals: Array
    is_ring: bool = False
    block_table: Array | None = None


def attend_at_once(
    new: tuple[object, object, object],
    held: Held,
    steps: HeadSteps,
    options: Mapping[str, object],
    rotation: Rotation | None = None,
    factors: object = None,
) -> Array | None:
    """`new` has q, k and v. With None, nothing has been done."""
    get, out, q = options.get, options.get("out"), cast(Array, new[0])
    further = (factors, steps.cos, steps.sin, steps.q_norm, steps.k_norm, get("sinks"), get("mask"), held.block_table)
    if options.keys() - _OPTIONS or not {Array, NoneType}.issuperset(map(type, (*new, *further))):
        return None
    written = [held.k._buffer, held.v._buffer]
    if out is not None:
        if type(out) is not Array or out.shape != (*q.shape[:3], held.v.shape[3]):
            return None
        if out._buffer in written or not is_addressable(out._layout):
            return None
        written.append(out._buffer)
    if any(isinstance(each, Array) and each._buffer in written for each in (*new, *further)):
        return None
    precision = get("qk_precision", "float32")  # the step's own is float32, which serves for either
    parse = cast(Callable[..., Options], parse_options)
    parsed = parse(get("scale"), get("softcap"), True, get("window"), False, None, precision, held.is_ring)
    operands = (*new, held.k, held.v, held.lengths, held.alarm, held.arrivals, *further)
    layouts = StepOperands._make(each._layout if isinstance(each, Array) else None for each in operands)
    chosen = StepOptions(parsed, rotation, steps.checked(_OP, layouts), steps.eps * bool(layouts.q_norm))
    caps = held.k.device.caps
    if not ((stepping := stepping_for(caps, layouts, chosen)) and is_sooner(caps, layouts, chosen)):
        return None
    if held.is_ring:
        check_ring(parsed, q.shape[2], held.k.shape[2])
    try:
        return cast(Array, Call(_OP, plan_step, operands, out, (stepping, chosen)).run())
    except UnsupportedError:
        if "attention_step" not in held.k.device.caps.failed_kernels:  # as this very call may have found
            raise
    return None
