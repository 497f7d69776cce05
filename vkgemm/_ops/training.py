"""`adamw_step`."""

import itertools
import math
from typing import Any

import numpy as np

from vkgemm._engine.array import Array, upload
from vkgemm._engine.host import HostData
from vkgemm._ops.call import Call, Immediate, is_writable, operation, require
from vkgemm._plan.adamw import plan_adamw
from vkgemm._plan.checks import real_number, whole_number

WRITTEN_SLOTS = (0, 2, 3)
LOG_OF_ZERO = -200.0  # any power of it is 0 in float32


class _Update(Call):
    """Writes to its inputs, so host arrays get the results back."""

    __slots__ = ("originals",)
    originals: tuple[Any, ...]

    def run(self) -> None:
        if self.on_host:
            self.plan()  # refuses bad input before any upload
            self.inputs = [upload(self.device, each) if type(each) is HostData else each for each in self.inputs]
        super().run()
        for slot in WRITTEN_SLOTS:
            if isinstance(self.originals[slot], np.ndarray):
                self.originals[slot][...] = self.inputs[slot].numpy()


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
    _check_targets(arrays)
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
    call = _Update(op, plan_adamw, (*arrays.values(), *numbers), None, None)
    call.originals = tuple(arrays.values())
    return call


def _check_targets(arrays: dict[str, Any]) -> None:
    for name, value in arrays.items():
        if name != "grads" and not is_writable(value):
            raise TypeError(f"adamw_step: {name} is updated in place, so it must be an Array or a writable ndarray")
    for (name, value), (other_name, other) in itertools.combinations(arrays.items(), 2):
        if _share_memory(value, other):
            raise ValueError(f"adamw_step: {name} and {other_name} overlap; give each an array of its own")


def _share_memory(one: Any, other: Any) -> bool:
    if isinstance(one, Array) and isinstance(other, Array):
        return not one._layout.quantized and bool(one.nbytes) and one._overlaps(other)
    return isinstance(one, np.ndarray) and isinstance(other, np.ndarray) and np.may_share_memory(one, other)
