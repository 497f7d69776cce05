"""One way to run attention: a tiling, and a split of the keys among workgroups."""

from typing import NamedTuple

from vkgemm._plan.attention.problem import Problem
from vkgemm._plan.attention.tiling import Tiling
from vkgemm._plan.plan import ceil_div


class Candidate(NamedTuple):
    tiling: Tiling
    splits: int  # of the keys, among workgroups

    @property
    def kernel(self) -> str:
        return self.tiling.kernel

    @property
    def path(self) -> str:
        return self.tiling.path

    def groups(self, problem: Problem) -> int:
        tiles = ceil_div(problem.rows, self.tiling.tile_rows) * ceil_div(problem.dv, self.tiling.v_part)
        return problem.heads * tiles * self.splits

    def partial_bytes(self, problem: Problem) -> int:
        parts = self.splits * self.tiling.parts
        return 4 * problem.heads * problem.rows * parts * (problem.dv + 4) if parts > 1 else 0

    def __str__(self) -> str:
        split = f", keys in {self.splits}" * (self.splits > 1)
        return f"{self.kernel}, {self.tiling.tile_rows}x{self.tiling.tile_keys} tiles{split}"
