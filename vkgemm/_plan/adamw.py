"""`adamw_step` as a dispatch."""

from vkgemm._core.caps import Caps
from vkgemm._core.dtypes import SHADER_TYPES, type_name
from vkgemm._plan.checks import check_integers
from vkgemm._plan.copy import PIECE, THREADS, copy, packed_copy
from vkgemm._plan.layout import IMMEDIATE, Layout
from vkgemm._plan.plan import LAUNCH_US, Builder, Operand, Plan, Pointer, ceil_div
from vkgemm._plan.rates import rates_of

ARRAYS = {"params": "PARAM_TYPE", "grads": "GRAD_TYPE", "m": "M_TYPE", "v": "V_TYPE"}
NUMBERS = ("step", "seed", "rates", "betaGaps", "betaLogs", "eps")  # the inputs after the arrays


def plan_adamw(
    caps: Caps,
    params: Layout,
    grads: Layout,
    m: Layout,
    v: Layout,
    step: Layout,
    seed: Layout,
    lr: Layout,
    *unused: object,
) -> Plan:
    given = {
        name: Operand(slot, layout)
        for slot, (name, layout) in enumerate(zip(ARRAYS, (params, grads, m, v), strict=True))
    }
    for name, (_, layout, _) in given.items():
        if layout.type not in ("F32", "BF16"):
            raise TypeError(f"adamw_step: {name} must be float32 or bfloat16, not {type_name(layout.type)}")
        if layout.shape != params.shape:
            raise ValueError(f"adamw_step: {name} {layout.shape} must have the shape of params, {params.shape}")
    if step != IMMEDIATE:
        check_integers("adamw_step", step=step)
        if step.size != 1:
            raise ValueError(f"adamw_step: step must be one number, not an array of shape {step.shape}")
    if lr != IMMEDIATE and (lr.type, lr.size) != ("F32", 1):
        raise ValueError(f"adamw_step: an lr on the device must be one float32, not {type_name(lr.type)} {lr.shape}")
    builder = Builder("adamw_step", caps, inputs=len(ARRAYS) + len(NUMBERS))
    if not params.size:
        return builder.plan

    flat = {
        name: each if each.layout.is_contiguous and not each.layout.misalignment else packed_copy(builder, each)
        for name, each in given.items()
    }
    pointers = {name: each.read() if name == "grads" else each.write() for name, each in flat.items()}
    pointers |= {name: Pointer(slot) for slot, name in enumerate(NUMBERS, len(ARRAYS))}
    pieces, tail = divmod(params.size, PIECE)
    constants = {ARRAYS[name]: SHADER_TYPES[each.layout.type] for name, each in given.items()}
    constants |= {"STEP_ON_DEVICE": step != IMMEDIATE, "LR_ON_DEVICE": lr != IMMEDIATE}
    estimate = LAUNCH_US + 28 * params.size / rates_of(caps).memory_bytes
    arguments = {**pointers, "pieces": pieces, "tail": tail}
    builder.dispatch("adamw", THREADS, ceil_div(pieces + 1, THREADS), constants, arguments, estimate)
    for name in ("params", "m", "v"):
        if flat[name] is not given[name]:
            copy(builder, flat[name], given[name])
    return builder.plan
