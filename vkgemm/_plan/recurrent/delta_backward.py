"""One scan of the delta rule's backward pass (shaders/recurrent/delta_backward.comp, which names the operands)."""

from dataclasses import replace

from vkgemm._core.caps import Caps
from vkgemm._core.errors import UnsupportedError
from vkgemm._plan.copy import contiguous_as, copy
from vkgemm._plan.layout import Layout, contiguous
from vkgemm._plan.plan import Builder, Operand, Plan, ceil_div
from vkgemm._plan.recurrent.scan import LONGEST_LINE, scan_for
from vkgemm._plan.recurrent.sequences import Bounds

OP = "gated_delta_rule_backward"
OPERANDS = ("a", "b", "c", "x", "z", "g", "beta")


def plan_delta_scan(
    caps: Caps,
    state: Layout,
    a: Layout | None,
    b: Layout,
    c: Layout | None,
    x: Layout | None,
    z: Layout,
    g: Layout,
    beta: Layout,
    _out: None,
    _overlapping: bool,
    _options: None,
) -> Plan:
    """Gives the last state, y and any second result. With x it is reversed, and without c it feeds back."""
    (batch, heads, length, lines), tokens = state.shape, b.shape[1]
    scan = scan_for(caps, length) if length <= LONGEST_LINE else None
    if scan is None:
        raise UnsupportedError(f"{OP}: a head of {length} is too large")
    builder = Builder(OP, caps, inputs=1 + len(OPERANDS))
    last = builder.output(contiguous("F32", state.shape))
    copy(builder, Operand(0, state), last)
    y = builder.output(contiguous("F32", (batch, tokens, heads, lines)))
    arguments = {
        "state": last.write(),
        "y": y.write(),
        "second": builder.output(y.layout).write() if c and not x else 0,
    }
    for slot, (name, layout) in enumerate(zip(OPERANDS, (a, b, c, x, z, g, beta), strict=True), 1):
        arguments[name] = contiguous_as(builder, Operand(slot, layout), "F32").read() if layout else 0
    is_aligned = length % 4 == 0 and not any(each and each.misalignment for each in (a, b, c))
    constants = {"HEADS": heads, "LINES": lines, "REVERSED": bool(x), "FEEDS_BACK": not c, "ALIGNED": is_aligned}
    scan = replace(scan, tile=max(scan.tile // 2, 1))  # a token takes up to twice the forward pass's shared memory
    groups, bounds = heads * ceil_div(lines, scan.columns), Bounds(batch, tokens, batch, False, None)
    scan.dispatch(builder, "delta_backward", groups, bounds, constants, arguments)
    return builder.plan
