"""The product kernels on cooperative matrices."""

from collections.abc import Iterator
from dataclasses import dataclass

from vkgemm._core.caps import Caps
from vkgemm._plan.matmul.intel_tiles import intel_tiles
from vkgemm._plan.matmul.problem import Problem
from vkgemm._plan.matmul.tiling import STEP, SharedTiling, Tiling, Work, chunk_loading, shared_tile_bytes
from vkgemm._plan.paths import largest_matrix_shape, shape_constants
from vkgemm._weights.formats import FORMATS, Format, GroupFormat


def _sums_type(problem: Problem) -> str:
    return "F16" if problem.half_sums else "F32"


@dataclass(frozen=True)
class Staged(SharedTiling):
    kernel = "matmul_coopmat"
    path = "coopmat"

    @classmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator[Tiling]:
        shape = largest_matrix_shape(caps, _sums_type(problem))
        if shape is None:
            return
        # A part of 8 matrices or so keeps the sums in registers, whatever the shape.
        m, n = shape.m, shape.n
        if caps.kind == "cpu":  # there, each unrolled product costs the compiler a tenth of a second
            yield cls(4 * m, 4 * n, 16, 2 * m, n)
            yield cls(m, 4 * n, 64, m, n, 2)
            return
        if caps.vendor == "Intel":
            row = FORMATS.get(problem.w_type)
            is_light = type(row) is Format and row.side_bytes < 4  # GGUF's formats, but for Q4_1 and Q5_1
            is_light &= problem.batches == 1 and not problem.gathered
            yield from (cls(*tile) for tile in intel_tiles(cls.kernel, is_light))
            return
        yield cls(16, 64, 64, 16, 16)
        yield cls(32, 4 * n, 64, 32, n)
        yield cls(4 * m, 4 * n, 32, 2 * m, 2 * n)
        yield cls(8 * m, 8 * n, 32, 4 * m, 2 * n)
        yield cls(8 * m, 8 * n, 32, 4 * m, 4 * n)

    def may_split(self, caps: Caps) -> bool:
        """Intel's largest tile has no registers left for a split's bounds: its compiler then copies every sum."""
        return caps.vendor != "Intel" or self.part_m * self.part_n <= 16 * 16

    def work(self, problem: Problem, caps: Caps) -> Work:
        area = self.tile_m * self.tile_n
        return Work(
            self.tile_n,
            self._operand_reads,
            self.tile_k,
            self.part_m * self.part_n // caps.subgroup_size * 5 // 4 + 50,
            area,
        )

    def constants(self, problem: Problem, caps: Caps, split_length: int) -> dict[str, int]:
        return super().constants(problem, caps, split_length) | shape_constants(caps, _sums_type(problem))


def _suits_a_workgroup(tiling: "Workgroup | Tensor", problem: Problem, caps: Caps) -> bool:
    sizes = (tiling.tile_n, tiling.tile_m, tiling.tile_k)  # the weights are operand A, so the product's M is our n
    return max(sizes) <= caps.coopmat2_max_dimension and any(
        shape[3:] == ("F16", _sums_type(problem), tiling.invocations) and shape.divides(*sizes)
        for shape in caps.workgroup_shapes
    )


@dataclass(frozen=True)
class Workgroup(Tiling):
    kernel = "matmul_workgroup"
    convolves = True
    path = "coopmat2"

    tile_k: int
    invocations: int

    @classmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator[Tiling]:
        every = (cls(16, 64, 64, 128), cls(32, 64, 64, 128), cls(64, 64, 32, 128), cls(128, 128, 32, 128))
        return (tiling for tiling in every if _suits_a_workgroup(tiling, problem, caps))

    def threads(self, caps: Caps) -> int:
        return self.invocations

    def work(self, problem: Problem, caps: Caps) -> Work:
        area = self.tile_m * self.tile_n
        reads = 2 * (self.tile_m + self.tile_n)
        return Work(self.tile_n, reads, self.tile_k, area // self.invocations * 5 // 4 + 50, area)

    def shared_bytes(self, problem: Problem, caps: Caps, split_length: int) -> int:
        tiles = shared_tile_bytes(self.tile_m, self.tile_n, self.tile_k)
        return caps.coopmat2_reserved_shared_memory + tiles + self._shift_bytes

    def unused_shared_bytes(self, caps: Caps) -> int:
        return caps.coopmat2_reserved_shared_memory  # the driver needs it for tensor loads

    def constants(self, problem: Problem, caps: Caps, split_length: int) -> dict[str, int]:
        loading = chunk_loading(problem, self.tile_n * self.tile_k, self.invocations)
        return super().constants(problem, caps, split_length) | loading | {"TILE_K": self.tile_k}


@dataclass(frozen=True)
class Tensor(Tiling):
    kernel = "matmul_coopmat2"
    path = "coopmat2"

    tile_k: int
    unrolled: int
    invocations: int

    @classmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator[Tiling]:
        every = (
            cls(16, 64, 128, 2, 128),
            cls(64, 64, 64, 2, 128),
            cls(128, 128, 64, 2, 256),
            cls(256, 128, 32, 4, 256),
        )
        return (tiling for tiling in every if _suits_a_workgroup(tiling, problem, caps))

    def threads(self, caps: Caps) -> int:
        return self.invocations

    def work(self, problem: Problem, caps: Caps) -> Work:
        area = self.tile_m * self.tile_n
        registers = min(2 * area // self.invocations + 100, 255)
        return Work(self.tile_n, 2 * (self.tile_m + self.tile_n), self.tile_k * self.unrolled, registers, area)

    def shared_bytes(self, problem: Problem, caps: Caps, split_length: int) -> int:
        row = FORMATS.get(problem.w_type)
        chunk_bytes = (32 if isinstance(row, GroupFormat) else 24) + 16 * bool(row.high_bytes) if row else 0
        staged = self.tile_n * self.tile_k * self.unrolled // 32 * chunk_bytes + 16
        return caps.coopmat2_reserved_shared_memory + staged + 4 * self.tile_n + self._shift_bytes

    def constants(self, problem: Problem, caps: Caps, split_length: int) -> dict[str, int]:
        return super().constants(problem, caps, split_length) | {
            "TILE_K": self.tile_k,
            "UNROLLED": self.unrolled,
            "RAGGED_K": problem.k % (self.tile_k * self.unrolled) != 0,
        }

    @property
    def k_multiple(self) -> int:
        return max(STEP, self.tile_k * self.unrolled)
