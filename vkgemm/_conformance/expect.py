"""The comparisons that hold results to the accuracy contract."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from vkgemm._oracle import tolerances
from vkgemm._oracle.reference import row_error

F32: np.dtype[Any] = np.dtype(np.float32)
F16: np.dtype[Any] = np.dtype(np.float16)
BF16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
FLOATS = {"F32": F32, "F16": F16, "BF16": BF16}


class Mismatch(Exception):
    """The library ran, and did the wrong thing."""


def expect(condition: object, complaint: str) -> None:
    if not condition:
        raise Mismatch(complaint)


def expect_close(
    actual: NDArray[Any], expected: NDArray[Any], dtype: np.dtype[Any], tolerance: float, units: Any = 1.0
) -> float:
    """Return the worst row's error, which may be `tolerance` plus the rounding to `dtype`. Measured in `units`."""
    _expect_layout(actual, expected.shape, dtype)
    found, wanted, limit = actual.astype(np.float64) / units, expected / units, tolerance + tolerances.rounding(dtype)
    error = row_error(found, wanted)
    if error > limit:
        with np.errstate(invalid="ignore"):
            distance = np.nan_to_num(np.abs(found - wanted), nan=np.inf)
        distance[(np.isnan(found) & np.isnan(wanted)) | (found == wanted)] = 0
        raise Mismatch(f"row error {error:.2e} is over {limit:.2e}; {_worst(actual, expected, distance)}")
    return error


def expect_each_close(actual: NDArray[Any], expected: NDArray[Any], dtype: np.dtype[Any], tolerance: float) -> float:
    """As `expect_close`, but each element is held to its own size, as far down as the least normal number."""
    _expect_layout(actual, expected.shape, dtype)
    with np.errstate(all="ignore"):
        found, rounded = actual.astype(np.float64), expected.astype(F32).astype(dtype).astype(np.float64)
        least = max(float(np.finfo(F16).smallest_subnormal) * (dtype == F16), tolerances.FLUSHED)
        errors = np.nan_to_num(np.maximum(np.abs(found - expected) - least, 0) / np.abs(expected), nan=np.inf)
    errors[(found == rounded) | (np.isnan(found) & np.isnan(expected))] = 0
    error, limit = float(errors.max(initial=0)), tolerance + tolerances.rounding(dtype)
    if error > limit:
        raise Mismatch(f"an element's error {error:.2e} is over {limit:.2e}; {_worst(actual, expected, errors)}")
    return error


def expect_log_sums(actual: NDArray[Any], expected: NDArray[Any], tolerance: float) -> None:
    """A sum's relative error is its logarithm's absolute one. Float32 adds a few roundings of the largest logit."""
    _expect_layout(actual, expected.shape, F32)
    wrong = ~np.isclose(
        actual.astype(np.float64), expected, rtol=8 * tolerances.rounding(F32), atol=tolerance, equal_nan=True
    )
    if wrong.any():
        raise Mismatch(
            f"the log-sum-exp is off in {wrong.sum()} of {wrong.size} rows; {_worst(actual, expected, wrong)}"
        )


def expect_equal(actual: NDArray[Any], expected: NDArray[Any], what: str = "the result") -> float:
    """Any NaN equals any other."""
    _expect_layout(actual, expected.shape, expected.dtype)
    found, wanted = actual.astype(np.float64), expected.astype(np.float64)
    wrong = (found != wanted) & ~(np.isnan(found) & np.isnan(wanted))
    if expected.dtype == np.int64:  # float64 has too few digits for it
        wrong = actual != expected
    if wrong.any():
        raise Mismatch(f"{what} differs in {wrong.sum()} of {wrong.size} places; {_worst(actual, expected, wrong)}")
    return 0.0


def expect_error(kind: type[Exception], pattern: str, call: Callable[[], object]) -> float:
    try:
        call()
    except kind as error:
        expect(re.search(pattern, str(error)), f"the message {str(error)!r} does not match {pattern!r}")
        return 0.0
    raise Mismatch(f"no {kind.__name__} was raised")


def _expect_layout(actual: NDArray[Any], shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    expect((actual.shape, actual.dtype) == (shape, dtype), f"got {actual.dtype} {actual.shape}, not {dtype} {shape}")


def _worst(actual: NDArray[Any], expected: NDArray[Any], badness: NDArray[Any]) -> str:
    index = tuple(map(int, np.unravel_index(np.argmax(badness), badness.shape)))
    return f"at {list(index)} got {float(actual[index]):.7g}, expected {float(expected[index]):.7g}"
