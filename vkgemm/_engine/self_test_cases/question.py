"""A call on host arrays, with its right answer."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from vkgemm._engine.launch import Request
from vkgemm._engine.trial import Value, layout_of
from vkgemm._oracle import reference, tolerances
from vkgemm._plan.plan import Plan
from vkgemm._plan.selection import Restriction

ROWS = 130  # just over the usual tiles, so that a subgroup which is missing leaves a hole
SUBNORMAL = 2e-5  # in float16

Results = Sequence[NDArray[np.generic]]


class Question(NamedTuple):
    planner: Callable[..., Plan]
    inputs: tuple[Value, ...]
    options: object
    answer: Callable[[], Results]  # the outputs, and then the inputs that are `updated`
    tolerance: float = tolerances.FIRST_USE  # for floats; integers must be equal
    updated: tuple[int, ...] = ()  # the slots of inputs that change in place
    restriction: Restriction = ()

    def on(self, kernel: str, splits: int = 1) -> "Question":
        """The same, with no choice left to the planner."""
        return self._replace(restriction=(("kernel", kernel), ("splits", splits)))

    def request(self) -> Request:
        return Request(self.planner, (*map(layout_of, self.inputs), None, False, self.options), self.restriction)

    def error_of(self, results: Results) -> float:
        return max(_error(*pair) for pair in zip(results, self.answer(), strict=True))


Questions = dict[str, Callable[[], Question]]  # by kernel


def _error(result: NDArray[np.generic], answer: NDArray[np.generic]) -> float:
    """Each column counts against its own size, so that large ones hide nothing."""
    if result.dtype.kind in "iu":
        return float(not np.array_equal(result, answer))
    found, wanted = (each.astype(np.float64).reshape(-1, result.shape[-1]) for each in (result, answer))
    units = np.linalg.norm(wanted, axis=0)
    return reference.row_error(found / units, wanted / units)


def waves(*shape: int, dtype: DTypeLike = np.float32, size: float = 1) -> NDArray[np.floating]:
    """Numbers with no pattern that a kernel could gain by, which are the same for one shape."""
    angles = np.arange(np.prod(shape)).reshape(shape) ** 2 % 1009 + sum(shape)
    return np.asarray(size * np.sin(angles)).astype(dtype)


def shuffled(rows: int, width: int) -> NDArray[np.float32]:
    """Each row has the steps from 0 to 8 in an order of its own, so no two of its numbers tie."""
    steps = np.tile(np.linspace(0, 8, width, dtype=np.float32), (rows, 1))
    return np.random.default_rng(0).permuted(steps, axis=1)


def integers(*values: int) -> NDArray[np.int32]:
    return np.array(values, np.int32)
