"""The product kernels that multiply several narrow numbers with each scalar instruction."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from vkgemm._core.caps import Caps
from vkgemm._plan.matmul.intel_tiles import intel_tiles
from vkgemm._plan.matmul.problem import Problem
from vkgemm._plan.matmul.tiling import PartedTiling, SharedTiling, Tiling, Work


@dataclass(frozen=True)
class Packed(SharedTiling):
    kernel = "matmul_packed"
    convolves = True
    path = "packed"
    uses_matrices = False

    @classmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator[Tiling]:
        if caps.kind == "cpu":  # there, large unrolled tiles only slow the compiler
            yield cls(8, 32, 32, 2, 4, 1)
            yield cls(16, 32, 64, 4, 4, 2)
            return
        if caps.vendor == "Intel":
            yield from (cls(*tile) for tile in intel_tiles(cls.kernel))
            return
        yield cls(16, 128, 32, 4, 4, 1)
        yield cls(64, 64, 32, 4, 4, 2)
        yield cls(128, 64, 32, 8, 4, 1)
        doubled = cls(128, 128, 32, 8, 8, 2)
        has_room = doubled.shared_bytes(problem, caps, problem.k) + problem.table_bytes <= caps.max_shared_memory
        yield doubled if has_room else replace(doubled, buffers=1)

    def product_rate(self, problem: Problem, caps: Caps) -> float:
        """Intel has no instruction for a pair, so its compiler takes each apart: three instructions a product."""
        return super().product_rate(problem, caps) / (3 if caps.vendor == "Intel" else 1)

    def narrowing_suffix(self, problem: Problem) -> str:
        return ".short"

    @property
    def is_narrowed(self) -> bool:
        return True

    def work(self, problem: Problem, caps: Caps) -> Work:
        registers = self.part_m * (self.part_n + 8) + 60
        return Work(self.tile_n, self._operand_reads // 2, self.tile_k, registers, self.tile_m * self.tile_n)


@dataclass(frozen=True)
class Bytes(PartedTiling):
    kernel = "matmul_bytes"
    path = "packed"
    uses_matrices = False

    @classmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator[Tiling]:
        if not (problem.byte_products and problem.quantized and caps.integer_dot):
            return
        if caps.kind == "cpu":
            yield cls(16, 16, 64, 2, 4)
            return
        if caps.vendor == "Intel":
            yield from (cls(*tile) for tile in intel_tiles(cls.kernel))
            return
        yield cls(16, 128, 32, 4, 4)
        yield cls(64, 64, 64, 4, 4)
        yield cls(128, 128, 64, 8, 8)

    def narrowing_suffix(self, problem: Problem) -> str:
        return ".bytes"

    @property
    def is_narrowed(self) -> bool:
        return True

    def product_rate(self, problem: Problem, caps: Caps) -> float:
        """An H100 runs these instructions at half rate. AMD and Intel do not, and a driver may emulate them.

        A CPU counts as fast, so that a model can be tried there.
        """
        speed = 1 / 8 if not caps.fast_integer_dot else 1 if caps.vendor == "NVIDIA" else 2
        speed = 8 if caps.kind == "cpu" else speed
        return speed * super().product_rate(problem, caps)

    def work(self, problem: Problem, caps: Caps) -> Work:
        registers = self.part_n * (self.part_m + 9) + 60
        return Work(2 * self.tile_n, self._operand_reads // 4, self.tile_k, registers, self.tile_m * self.tile_n)

    def shared_bytes(self, problem: Problem, caps: Caps, split_length: int) -> int:
        return (self.tile_m + self.tile_n) * self.tile_k // 32 * 36 + self._shift_bytes
