"""One way to run a product: a tiling, and a split of k among workgroups."""

from typing import NamedTuple

from vkgemm._core.caps import Caps
from vkgemm._plan.matmul.problem import Problem
from vkgemm._plan.matmul.tiling import Tiling
from vkgemm._plan.paths import LANELESS_PATHS
from vkgemm._plan.plan import ceil_div, round_up


class Candidate(NamedTuple):
    tiling: Tiling
    splits: int

    @property
    def kernel(self) -> str:
        return self.tiling.kernel

    @property
    def path(self) -> str:
        return self.tiling.path

    def split_length(self, problem: Problem) -> int:
        return round_up(ceil_div(problem.k, self.splits), self.tiling.k_multiple)

    def layers(self, problem: Problem) -> int:
        """The splits that get any of k, once their length is rounded up."""
        return ceil_div(problem.k, self.split_length(problem))

    def groups(self, problem: Problem) -> int:
        tiles = ceil_div(problem.m, self.tiling.tile_m) * ceil_div(problem.n, self.tiling.tile_n)
        return tiles * problem.batches * self.layers(problem)

    def shared_bytes(self, problem: Problem, caps: Caps) -> int:
        corners = 20 * self.tiling.tile_m * bool(problem.taps)  # of the patches, and their exponents
        return self.tiling.shared_bytes(problem, caps, self.split_length(problem)) + problem.table_bytes + corners

    def fits(self, problem: Problem, caps: Caps) -> bool:
        threads = self.tiling.threads(caps)
        return (
            threads <= caps.max_threads
            and (self.tiling.path in LANELESS_PATHS or threads % caps.subgroup_size == 0)
            and (self.splits == 1 or (self.tiling.may_split(caps) and not problem.weighed))
            and self.split_length(problem) <= self.tiling.longest_split(caps)
            and self.shared_bytes(problem, caps) <= caps.max_shared_memory
        )

    def __str__(self) -> str:
        return f"{self.kernel}, {self.tiling.tile_m}x{self.tiling.tile_n} tiles" + f", k in {self.splits}" * (
            self.splits > 1
        )
