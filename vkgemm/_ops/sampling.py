"""`sample`."""

import secrets
from typing import Any

import numpy as np

from vkgemm._engine.array import Array
from vkgemm._engine.host import as_ndarray
from vkgemm._ops.call import Call, Immediate, as_indices, operation, require
from vkgemm._plan.rowwise.sampling import OPTIONS, PENALTIES, plan_sample

_LARGEST = 3e38
_RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, _LARGEST),
    "top_k": (0, 2**31 - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
}
_RANGES |= {"seed": (-(2**63), 2**64 - 1), "step": (0, 2**31 - 1), "repetition_penalty": (1e-30, _LARGEST)}


@operation
def sample(
    logits: Any,
    *,
    temperature: Any = 1.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
    history: Any = None,
    repetition_penalty: Any = None,
    frequency_penalty: Any = None,
    presence_penalty: Any = None,
    seed: Any = None,
    step: Any = 0,
    out: Any = None,
) -> Call:
    """Draw one int32 token from each row of `logits`. Each option is a number, or an array with one for each row.

    The draw depends on `seed` and `step`. A row with NaN, or with no logit above minus infinity, gives -1.
    """
    require("sample", logits=logits)
    penalties = (repetition_penalty, frequency_penalty, presence_penalty)
    if history is None and any(each is not None for each in penalties):
        raise ValueError(f"sample: {', '.join(PENALTIES)} need the history of each row's tokens")
    values = [temperature, top_k, top_p, min_p, secrets.randbits(32) if seed is None else seed, step]
    values += [neutral if each is None else each for each, neutral in zip(penalties, (1, 0, 0), strict=True)]
    return Call(
        "sample", plan_sample, (logits, as_indices("sample", history), *map(_option, OPTIONS, values)), out, None
    )


def checked_option(name: str, value: Any) -> Any:
    """A host value, as an ndarray of the type that the device takes."""
    (least, most), is_whole = _RANGES.get(name, (-_LARGEST, _LARGEST)), OPTIONS[name] == "I32"
    array = as_ndarray(f"sample: {name}", value)
    if array.dtype.kind == "b" or (is_whole and array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"sample: {name} must be {'an integer' if is_whole else 'a number'}, not {value!r}")
    wide = array.astype(np.float64)
    if not ((least <= wide) & (wide <= float(most))).all():
        raise ValueError(f"sample: {name} must lie in {least:g}..{most:g}, not {value!r}")
    return _folded(array) if is_whole else wide.astype(np.float32)


def _folded(integers: Any) -> Any:
    """To 32 bits. Only a seed has more."""
    wide = integers.astype(np.uint64)
    return np.asarray(wide ^ wide >> np.uint64(32)).astype(np.int32)


def _option(name: str, value: Any) -> Any:
    if isinstance(value, Array):
        return value
    array = checked_option(name, value)
    return array if array.ndim else Immediate("sample", "i" if OPTIONS[name] == "I32" else "f", array.item())
