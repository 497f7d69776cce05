"""The levels that a weight can take before it is scaled, and rounding to them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from vkgemm._weights.encoders.groups import Floats, divide, dot


class Grid:
    """Every integer from `lowest` to `highest`."""

    def __init__(self, lowest: int, highest: int) -> None:
        self.lowest = lowest
        self.highest = highest

    def nearest(self, positions: Floats) -> Floats:
        """The nearest levels. Overwrites `positions`."""
        np.rint(positions, out=positions)
        return positions.clip(self.lowest, self.highest, out=positions)

    def codes(self, positions: Floats) -> NDArray[np.uint8]:
        """The indices of the nearest levels. Overwrites `positions`."""
        return (self.nearest(positions) - self.lowest).astype(np.uint8)

    def squared_error(self, groups: Floats, scales: Floats) -> Floats:
        residuals = self.nearest(groups * divide(1, scales))
        residuals *= scales
        residuals -= groups
        return dot(residuals, residuals)


class Codebook(Grid):
    """Unevenly spaced integers, in rising order."""

    def __init__(self, levels: Sequence[int]) -> None:
        super().__init__(levels[0], levels[-1])
        # The boundaries between integers are multiples of a half, so a table of half-unit cells rounds exactly.
        centres = np.arange(self.lowest + 0.25, self.highest + 0.5, 0.5)
        self._cell_codes: NDArray[np.uint8] = np.abs(centres[:, None] - levels).argmin(axis=1).astype(np.uint8)
        self._cell_levels: Floats = np.array(levels, np.float32)[self._cell_codes]

    def nearest(self, positions: Floats) -> Floats:
        return self._cell_levels.take(self._cells(positions), mode="wrap")

    def codes(self, positions: Floats) -> NDArray[np.uint8]:
        return self._cell_codes.take(self._cells(positions))

    def _cells(self, positions: Floats) -> NDArray[np.int32]:
        positions.clip(self.lowest, self.highest, out=positions)
        positions -= self.lowest
        positions *= 2
        return positions.astype(np.int32)
