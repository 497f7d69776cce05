"""What the cases on images share: the two memory orders, and a comparison in which a row is one pixel's channels."""

import numpy as np
from numpy.typing import NDArray

from vkgemm._conformance.expect import expect_close
from vkgemm._conformance.layouts import CONTIGUOUS, LAYOUTS, Layout, Shape


def _channels_last(layout: Layout) -> Layout:
    def stored(shape: Shape) -> Shape:
        return (shape[0], *shape[2:], shape[1])

    return Layout(
        lambda shape: layout.outer(stored(shape)),
        lambda array, shape: layout.view(array, stored(shape)).transpose(0, len(shape) - 1, *range(1, len(shape) - 1)),
    )


CHANNELS_LAST = _channels_last(CONTIGUOUS)
ORDERS = {"first": CONTIGUOUS, "last": CHANNELS_LAST}
VIEWS = {name: LAYOUTS[name] for name in ("aligned", "misaligned", "stepped", "transposed")}
VIEWS |= {f"last-{name}": _channels_last(LAYOUTS[name]) for name in ("aligned", "misaligned")}


def expect_pixels(
    actual: NDArray[np.generic], expected: NDArray[np.float64], dtype: np.dtype[np.generic], tolerance: float
) -> float:
    return expect_close(np.moveaxis(actual, 1, -1), np.moveaxis(expected, 1, -1), dtype, tolerance)
