"""`adamw_step`."""

import math
from typing import Any

from vkgemm._engine.array import Array
from vkgemm._ops.call import Call, Immediate, operation, require
from vkgemm._ops.in_place import InPlaceCall, check_targets
from vkgemm._plan.adamw import plan_adamw
from vkgemm._plan.checks import real_number, whole_number

LOG_OF_ZERO = -200.0  # any power of it is 0 in float32


@operation
def adamw_step(
    params: Any,
    grads: Any,
    m: Any,
    v: Any,
    *,
    step: Any,
    lr: Any,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    seed: int = 0,
) -> Call:
    """Update `params` and the moments `m` and `v` in place, as PyTorch's AdamW does. `step` counts from 1.

    bfloat16 parameters are rounded stochastically, by `seed` and `step`. In a graph, `step` and `lr` may be `Array`s.
    """
    op, arrays = "adamw_step", {"params": params, "grads": grads, "m": m, "v": v}
    require(op, **arrays)
    check_targets(op, arrays, ("params", "m", "v"))
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise TypeError(f"{op}: betas must be a pair of numbers, not {betas!r}")
    both = [real_number(op, "each beta", beta, 0, 1) for beta in betas]
    rate = 0 if isinstance(lr, Array) else real_number(op, "lr", lr, 0, 1e19)
    decay = real_number(op, "weight_decay", weight_decay, 0, 1e19)
    numbers = (
        step if isinstance(step, Array) else Immediate(op, "I", whole_number(op, "step", step, 1, 2**31 - 1)),
        Immediate(op, "Q", whole_number(op, "seed", seed, 0, 2**64 - 1)),
        lr if isinstance(lr, Array) else Immediate(op, "2f", rate, 1 - rate * decay),
        Immediate(op, "2f", *(1 - beta for beta in both)),
        Immediate(op, "2f", *(math.log(beta) if beta else LOG_OF_ZERO for beta in both)),
        Immediate(op, "2f", real_number(op, "eps", eps, 0), decay),
    )
    call = InPlaceCall(op, plan_adamw, (*arrays.values(), *numbers), None, None)
    call.targets = {0: params, 2: m, 3: v}
    return call
