"""The levels that a weight can take before it is scaled, and rounding to them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from vkgemm._weights.encoders.groups import Bytes, Floats, divide, dot, fused, look_up, namespace, reusing


class Grid:
    """Every integer from `lowest` to `highest`."""

    def __init__(self, lowest: int, highest: int) -> None:
        self.lowest = lowest
        self.highest = highest

    def nearest(self, groups: Floats, factor: Floats | float, shift: float = 0) -> Floats:
        """The levels nearest to `groups * factor - shift`."""
        return self._round(factor, shift, groups)

    def codes(self, groups: Floats, scales: Floats) -> Bytes:
        """The indices of the nearest levels."""
        return (self.nearest(groups, divide(1, scales)) - self.lowest).astype(np.uint8)

    def squared_error(self, groups: Floats, scales: Floats) -> Floats:
        residuals = self.nearest(groups, divide(1, scales))
        residuals *= scales
        residuals -= groups
        return dot(residuals, residuals)

    @fused
    def _round(self, factor: Floats | float, shift: float, groups: Floats) -> Floats:
        xp, positions = namespace(groups), groups * factor
        if shift:
            positions = xp.subtract(positions, shift, **reusing(positions))
        return xp.clip(xp.round(positions, **reusing(positions)), self.lowest, self.highest, **reusing(positions))


class Codebook(Grid):
    """Unevenly spaced integers, in rising order."""

    def __init__(self, levels: Sequence[int]) -> None:
        super().__init__(levels[0], levels[-1])
        # The boundaries between integers are multiples of a half, so a table of half-unit cells rounds exactly.
        centres = np.arange(self.lowest + 0.25, self.highest + 0.5, 0.5)
        self._cell_codes = np.abs(centres[:, None] - levels).argmin(axis=1).astype(np.uint8)
        self._cell_levels = np.array(levels, np.float32)[self._cell_codes]

    def nearest(self, groups: Floats, factor: Floats | float, shift: float = 0) -> Floats:
        return look_up(self._cell_levels, self._cells(factor, shift, groups))

    def codes(self, groups: Floats, scales: Floats) -> Bytes:
        return look_up(self._cell_codes, self._cells(divide(1, scales), 0, groups))

    @fused
    def _cells(self, factor: Floats | float, shift: float, groups: Floats) -> Floats:
        xp, positions = namespace(groups), groups * factor
        positions = xp.clip(positions, self.lowest + shift, self.highest + shift, **reusing(positions))
        positions = xp.subtract(positions, self.lowest + shift, **reusing(positions))
        return xp.multiply(positions, 2, **reusing(positions)).astype(np.int32)
