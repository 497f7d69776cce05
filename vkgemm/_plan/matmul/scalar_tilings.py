"""The product kernels that need no matrix hardware."""

from collections.abc import Iterator
from dataclasses import dataclass

from vkgemm._core.caps import Caps
from vkgemm._core.dtypes import SHADER_TYPES
from vkgemm._core.modules import manifest
from vkgemm._plan.matmul.intel_tiles import intel_tiles
from vkgemm._plan.matmul.problem import Problem
from vkgemm._plan.matmul.tiling import PartedTiling, Tiling, Work
from vkgemm._plan.plan import ceil_div
from vkgemm._plan.rates import rates_of

PROLOGUE_INSTRUCTIONS = 16  # for each element of x


@dataclass(frozen=True)
class Matvec(Tiling):
    kernel = "matvec"
    path = "matvec"
    uses_matrices = False

    slices: int

    @classmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator[Tiling]:
        tile_m = 1 if problem.m == 1 else 2 if problem.m == 2 else 4
        if not problem.dense:
            yield from (cls(tile_m, tile_n, slices) for tile_n in (16, 32) for slices in (2, 4, 8, 16))
        else:  # many short workgroups stream best, until x is a large part of what they read
            slices = 2 if problem.k < 2048 else min(8, caps.max_threads // 32)
            yield from (cls(tile_m, tile_n, slices) for tile_n in (2, 4)[: 1 + (tile_m > 2)])
            if problem.batches * problem.n <= rates_of(caps).units:  # as a router's
                yield cls(tile_m, 1, slices)
            if problem.batches * problem.n <= 2 * rates_of(caps).units and problem.m > 8:  # and for a batch of tokens
                yield cls(2, 4, 4)

    def threads(self, caps: Caps) -> int:
        return 32 * self.slices

    def module_suffix(self, problem: Problem, caps: Caps) -> str:
        return ".factored" * self._is_factored(problem, caps) + ".prologue" * bool(problem.prologue and problem.dense)

    def product_rate(self, problem: Problem, caps: Caps) -> float:
        return super().product_rate(problem, caps) * (2 if self._is_factored(problem, caps) else 1)

    def _is_factored(self, problem: Problem, caps: Caps) -> bool:
        """That variant applies a scale once for each row of x, so it pays for one or two. A CPU takes it for CI."""
        is_wanted = self.tile_m <= 2 and caps.float16 and (caps.vendor == "AMD" or caps.kind == "cpu")
        return is_wanted and f"{self.kernel}.{problem.module_suffix}.factored" in manifest()

    @property
    def ranks_experts(self) -> bool:
        return True

    def takes_prologue(self, problem: Problem, caps: Caps) -> bool:
        """Every workgroup repeats it, which must cost less than a dispatch."""
        rates, groups = (
            rates_of(caps),
            problem.batches * ceil_div(problem.m, self.tile_m) * ceil_div(problem.n, self.tile_n),
        )
        repeated = ceil_div(groups, rates.units) * self.tile_m * problem.k * PROLOGUE_INSTRUCTIONS
        return problem.dense and repeated < rates.launch_us * rates.instructions

    def work(self, problem: Problem, caps: Caps) -> Work:
        rows = self.tile_n if problem.dense else self.tile_n // 8  # of one invocation
        return Work(
            decodes=self.tile_n,
            operand_reads=self.tile_m * self.tile_n // rows,
            round_length=self.slices * (256 if problem.dense else 128),
            registers=24 + rows * (8 + 2 * self.tile_m),
            finished_sums=self.tile_m * rows * self.slices * 32,
        )

    def shared_bytes(self, problem: Problem, caps: Caps, split_length: int) -> int:
        subgroups = self.threads(caps) // min(self.least_lanes(problem, caps), 32)
        norms = 16 * (subgroups + 1) * self.tile_m * problem.dense
        return 4 * subgroups * self.tile_m * self.tile_n + norms + self._shift_bytes + 4

    def constants(self, problem: Problem, caps: Caps, split_length: int) -> dict[str, int]:
        constants = super().constants(problem, caps, split_length)
        if problem.dense:
            constants["SHARE_PIECES"] = 1
        if problem.dense or problem.quantized:
            constants["SUBGROUP_SIZE"] = self.least_lanes(problem, caps)
        if self._is_factored(problem, caps):
            constants["IS_GCN"] = 32 not in caps.subgroup_sizes  # and a CPU, for CI
        return constants | {"X_TYPE": SHADER_TYPES[problem.x_type]}


@dataclass(frozen=True)
class Plain(PartedTiling):
    kernel = "matmul_plain"
    path = "plain"
    convolves = True
    uses_matrices = False

    buffers: int = 1

    @classmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator[Tiling]:
        if caps.vendor == "Intel":
            yield from (cls(*tile) for tile in intel_tiles(cls.kernel))
            return
        yield cls(16, 64, 32, 4, 4, 1)
        yield cls(64, 64, 16, 8, 4, 1)
        if caps.kind != "cpu":  # there, large unrolled tiles only slow the compiler
            yield cls(128, 128, 16, 8, 8, 2)
        if caps.kind != "cpu" and caps.vendor != "AMD":  # RADV spills with this many sums
            yield cls(128, 128, 8, 16, 8, 2)

    def work(self, problem: Problem, caps: Caps) -> Work:
        area = self.tile_m * self.tile_n
        return Work(self.tile_n, self._operand_reads, self.tile_k, self.part_m * self.part_n + 90, area)

    def shared_bytes(self, problem: Problem, caps: Caps, split_length: int) -> int:
        return 4 * self.buffers * self.tile_k * (self.tile_m + self.tile_n) + self._shift_bytes + 16

    def constants(self, problem: Problem, caps: Caps, split_length: int) -> dict[str, int]:
        return super().constants(problem, caps, split_length) | {
            "BUFFERS": self.buffers,
            "X_TYPE": SHADER_TYPES[problem.x_type],
            "W_TRANSPOSED": problem.w_transposed,
            "FETCHES_AHEAD": caps.vendor != "Intel" or self.part_m * self.part_n <= 16,
        }
