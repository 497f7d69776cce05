"""Holds a candidate's results to the plain path's, within the accuracy contract."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkgemm._engine.array import Array
from vkgemm._ops.call import Call
from vkgemm._oracle import tolerances


def contract_tolerance(operation: str, call: Call, keywords: Mapping[str, Any]) -> float:
    if keywords.get("accumulate", "float32") != "float32":
        return tolerances.RELAXED_SUMS
    if operation == "attention":
        return tolerances.ATTENTION
    factors = {value.format if isinstance(value, Array) else value.layout.type for value in call.inputs[:2]}
    return tolerances.MEASURED_FLOAT32_PRODUCT if factors == {"F32"} else tolerances.PRODUCT


class Reference:
    """The results that a right candidate gives."""

    def __init__(self, results: Sequence[NDArray[Any]], tolerance: float) -> None:
        self._outputs = [_Output(result, tolerance) for result in results]

    @property
    def is_telling(self) -> bool:
        """NaN would match a kernel that writes nothing, and zeros one that reads nothing."""
        return self._outputs[0].has_values and not any(output.has_nan for output in self._outputs)

    def matches(self, results: Sequence[NDArray[Any]]) -> bool:
        return all(output.matches(result) for output, result in zip(self._outputs, results, strict=True))


class _Output:
    def __init__(self, result: NDArray[Any], tolerance: float) -> None:
        rows = _as_rows(result)
        self.has_nan = bool(np.isnan(rows).any())
        # Infinities are rightful: the log-sum-exp of a fully masked row is one.
        self._infinite = np.isinf(rows)
        self._infinities = rows[self._infinite]
        self._rows = np.where(self._infinite, np.float32(0), rows)
        sizes = _norms(self._rows)
        self.has_values = bool((sizes > 0).any())
        # A short row can cancel to almost nothing by chance, and rounding is then large beside it.
        typical = np.median(sizes[sizes > 0]) if self.has_values else 0
        rounding = 2 * tolerances.rounding(result.dtype)  # the two results may be rounded in opposite directions
        self._limits = (tolerance + rounding) * np.maximum(sizes, typical)

    def matches(self, result: NDArray[Any]) -> bool:
        rows = _as_rows(result)
        if not np.array_equal(rows[self._infinite], self._infinities):
            return False
        with np.errstate(all="ignore"):
            errors = rows - self._rows
            errors[self._infinite] = 0
            return bool((_norms(errors) <= self._limits).all())


def _as_rows(result: NDArray[Any]) -> NDArray[np.float32]:
    with np.errstate(invalid="ignore"):
        return np.atleast_2d(result.astype(np.float32, copy=False))


def _norms(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray(np.sqrt(np.einsum("...i,...i->...", rows, rows)))
