"""The product kernels on cooperative matrices."""

from collections.abc import Iterator
from dataclasses import dataclass

from vkgemm._core.caps import Caps, MatrixShape
from vkgemm._plan.matmul.direct_tiling import Direct
from vkgemm._plan.matmul.problem import Problem
from vkgemm._plan.matmul.tiling import STEP, PartedTiling, Tiling, Work
from vkgemm._plan.paths import largest_matrix_shape, shape_constants
from vkgemm._weights.formats import FORMATS, GROUP_FORMATS

__all__ = ["Direct", "Staged", "Tensor"]  # pickled plans name `Direct` here


def _sums_type(problem: Problem) -> str:
    return "F16" if problem.half_sums else "F32"


@dataclass(frozen=True)
class Staged(PartedTiling):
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
            return
        yield cls(16, 64, 64, 16, 16)
        yield cls(4 * m, 4 * n, 32, 2 * m, 2 * n)
        yield cls(8 * m, 8 * n, 32, 4 * m, 2 * n)
        yield cls(8 * m, 8 * n, 64, 4 * m, 2 * n)

    def work(self, problem: Problem, caps: Caps) -> Work:
        area = self.tile_m * self.tile_n
        return Work(self.tile_n, self._operand_reads, self.tile_k, self.part_m * self.part_n // 20 + 64, area)

    def shared_bytes(self, problem: Problem, caps: Caps, split_length: int) -> int:
        return (self.tile_m + self.tile_n) * (2 * self.tile_k + 16) + self._parts * 1024 + self._shift_bytes

    def constants(self, problem: Problem, caps: Caps, split_length: int) -> dict[str, int]:
        return super().constants(problem, caps, split_length) | shape_constants(caps, _sums_type(problem))


@dataclass(frozen=True)
class Tensor(Tiling):
    kernel = "matmul_coopmat2"
    path = "coopmat2"

    tile_k: int
    unrolled: int
    invocations: int

    @classmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator[Tiling]:
        for tiling in (
            cls(16, 64, 128, 2, 128),
            cls(64, 64, 64, 2, 128),
            cls(128, 128, 64, 2, 256),
            cls(128, 128, 64, 4, 256),
            cls(256, 128, 32, 4, 256),
        ):
            if any(tiling._fits(shape, problem, caps) for shape in caps.workgroup_shapes):
                yield tiling

    def threads(self, caps: Caps) -> int:
        return self.invocations

    def work(self, problem: Problem, caps: Caps) -> Work:
        area = self.tile_m * self.tile_n
        registers = min(2 * area // self.invocations + 100, 255)
        return Work(self.tile_n, 2 * (self.tile_m + self.tile_n), self.tile_k * self.unrolled, registers, area)

    def shared_bytes(self, problem: Problem, caps: Caps, split_length: int) -> int:
        row = FORMATS.get(problem.w_type)
        chunk_bytes = (32 if row.name in GROUP_FORMATS else 24) + 16 * bool(row.high_bytes) if row else 0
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

    def _fits(self, shape: MatrixShape, problem: Problem, caps: Caps) -> bool:
        # The weights are operand A, so the product's M is our n.
        return (
            (shape.operands, shape.sums, shape.invocations) == ("F16", _sums_type(problem), self.invocations)
            and shape.divides(self.tile_n, self.tile_m, self.tile_k)
            and max(self.tile_m, self.tile_n, self.tile_k) <= caps.coopmat2_max_dimension
        )
