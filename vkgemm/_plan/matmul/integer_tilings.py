"""The product kernels for int8 activations."""

from collections.abc import Iterator
from dataclasses import dataclass

from vkgemm._core.caps import Caps
from vkgemm._plan.matmul.intel_tiles import intel_tiles
from vkgemm._plan.matmul.problem import SCALE_BLOCK, Problem
from vkgemm._plan.matmul.tiling import PartedTiling, Tiling, Work
from vkgemm._plan.paths import largest_matrix_shape, shape_constants
from vkgemm._plan.plan import next_power_of_two

LONGEST_EXACT_SUM = 1 << 16  # twice as many products of -128 would overflow int32
# tile_m, tile_n, tile_k, unrolled, invocations
TENSOR_TILES = ((32, 32, 128, 4, 128), (128, 128, 128, 8, 256))


@dataclass(frozen=True)
class IntegerTiling(Tiling):
    @property
    def is_narrowed(self) -> bool:
        return False


@dataclass(frozen=True)
class IntegerMatvec(IntegerTiling):
    kernel = "integer_matvec"
    path = "matvec"
    uses_matrices = False

    invocations: int

    @classmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator[Tiling]:
        tile_m = min(next_power_of_two(problem.m), 8)
        for tile_n in (2,) if caps.kind == "cpu" else (2, 4, 8):
            yield from (cls(tile_m, tile_n, invocations) for invocations in (64, 128, 256))

    def threads(self, caps: Caps) -> int:
        return self.invocations

    def work(self, problem: Problem, caps: Caps) -> Work:
        area = self.tile_m * self.tile_n
        return Work(
            self.tile_n, self.tile_m, 16 * self.invocations, 24 + area + 4 * self.tile_n, area * self.invocations
        )

    def shared_bytes(self, problem: Problem, caps: Caps, split_length: int) -> int:
        return 4 * self.invocations // self.least_lanes(problem, caps) * self.tile_m * self.tile_n

    def constants(self, problem: Problem, caps: Caps, split_length: int) -> dict[str, int]:
        return super().constants(problem, caps, split_length) | {"SUBGROUP_SIZE": self.least_lanes(problem, caps)}


@dataclass(frozen=True)
class IntegerPlain(PartedTiling, IntegerTiling):
    kernel = "integer_plain"
    path = "plain"
    uses_matrices = False

    @classmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator[Tiling]:
        if caps.vendor == "Intel":
            yield from (cls(*tile) for tile in intel_tiles(cls.kernel))
            return
        yield cls(16, 64, 64, 4, 4)
        if caps.kind != "cpu":  # there, large unrolled tiles only slow the compiler
            yield cls(64, 64, 64, 8, 4)

    def work(self, problem: Problem, caps: Caps) -> Work:
        area = self.tile_m * self.tile_n
        registers = 60 + (1 + problem.blocked) * self.part_m * self.part_n // (32 if self.uses_matrices else 1)
        return Work(self.tile_n, self._operand_reads // 4, self.tile_k, registers, area)

    def shared_bytes(self, problem: Problem, caps: Caps, split_length: int) -> int:
        return (self.tile_m + self.tile_n) * (self.tile_k + 16)


@dataclass(frozen=True)
class IntegerStaged(IntegerPlain):
    """The same tiles, of which a subgroup's matrices take each part."""

    kernel = "integer_coopmat"
    path = "coopmat"
    uses_matrices = True

    @classmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator[Tiling]:
        shape = largest_matrix_shape(caps, "I32")
        assert shape is not None
        m, n = shape.m, shape.n
        if caps.kind == "cpu":
            yield cls(2 * m, 4 * n, 64, m, n)
            return
        if caps.vendor == "Intel":
            is_light = not (problem.blocked and problem.quantized)
            yield from (cls(*tile) for tile in intel_tiles(cls.kernel, is_light))
            return
        for tile_k in (64, 128):
            yield cls(16, 4 * n, tile_k, 16, n)
            yield cls(4 * m, 4 * n, tile_k, 2 * m, 2 * n)
            if not problem.blocked:
                yield cls(8 * m, 8 * n, tile_k, 4 * m, 2 * n)

    def shared_bytes(self, problem: Problem, caps: Caps, split_length: int) -> int:
        return super().shared_bytes(problem, caps, split_length) + self._parts * 1024

    def constants(self, problem: Problem, caps: Caps, split_length: int) -> dict[str, int]:
        return super().constants(problem, caps, split_length) | shape_constants(caps, "I32")


@dataclass(frozen=True)
class IntegerTensor(IntegerTiling):
    kernel = "integer_coopmat2"
    path = "coopmat2"
    caution = 2  # tiles that reach past an edge are several times slower

    tile_k: int
    unrolled: int
    invocations: int

    @classmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator[Tiling]:
        for tile_m, tile_n, tile_k, unrolled, invocations in TENSOR_TILES:
            # A second matrix of totals leaves registers for the smallest tile only.
            if problem.blocked and (tile_m > 32 or tile_k != SCALE_BLOCK):
                continue
            if any(
                shape.divides(tile_m, tile_n, tile_k) and shape[3:] == ("I8", "I32", invocations)
                for shape in caps.workgroup_shapes
            ):
                yield cls(tile_m, tile_n, tile_k, 1 if problem.blocked else unrolled, invocations)

    def threads(self, caps: Caps) -> int:
        return self.invocations

    def work(self, problem: Problem, caps: Caps) -> Work:
        area = self.tile_m * self.tile_n
        registers = (1 + problem.blocked) * area // self.invocations + 100
        return Work(self.tile_n, self.tile_m + self.tile_n, self.k_multiple, registers, area)

    def shared_bytes(self, problem: Problem, caps: Caps, split_length: int) -> int:
        return caps.coopmat2_reserved_shared_memory

    def constants(self, problem: Problem, caps: Caps, split_length: int) -> dict[str, int]:
        return super().constants(problem, caps, split_length) | {"TILE_K": self.tile_k, "UNROLLED": self.unrolled}

    @property
    def k_multiple(self) -> int:
        return self.tile_k * self.unrolled
