"""The product kernels that need no narrowing pass: for operands in any order, and for float32 on matrix units."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from vkgemm._core.caps import Caps, MatrixShape
from vkgemm._core.quirks import longest_sum
from vkgemm._plan.matmul.intel_tiles import Geometry, intel_tiles
from vkgemm._plan.matmul.problem import Problem
from vkgemm._plan.matmul.tiling import STEP, Tiling, Work
from vkgemm._plan.paths import has_bfloat_matrices, largest_matrix_shape, shape_constants
from vkgemm._plan.plan import ceil_div

# The tile's height and width, those of a subgroup's part, and the subgroups that share a part.
STRIDED_TILES = (
    (16, 16, 16, 16, 16),
    (16, 32, 16, 32, 8),
    (32, 16, 32, 16, 8),
    (16, 128, 16, 32, 2),
    (128, 16, 32, 16, 2),
    (32, 32, 32, 32, 4),
    (64, 64, 32, 32, 2),
    (128, 64, 64, 32, 1),
    (128, 128, 64, 32, 1),
    (128, 128, 64, 64, 1),
)
# For widths such as 320 and 768, and for one wave where the others need two. They cannot read an operand across.
ODD_TILES = ((128, 96, 64, 48, 1), (128, 160, 32, 80, 1), (128, 192, 64, 48, 1))
SPLIT_TILES = (
    (32, 32, 16, 32, 4),
    (64, 64, 32, 32, 1),
    (64, 64, 32, 32, 2),
    (128, 64, 32, 32, 1),
    (128, 128, 64, 32, 1),
)
# On a CPU, each unrolled product costs the compiler a tenth of a second.
CPU_TILES = ((16, 32, 16, 16, 1), (8, 32, 8, 16, 2))
MOST_LOADS = 8  # of one operand, that an invocation holds
MOST_AMD_SUMS = 64  # in a lane; past that, RADV's figures show spills


def _shape(caps: Caps) -> MatrixShape:
    shape = largest_matrix_shape(caps, "F32")
    assert shape is not None
    return shape


@dataclass(frozen=True)
class _Sliced(Tiling):
    """For the kernels on shaders/matmul/subgroup_sums.glsl."""

    path = "coopmat"
    gains_from_fixed_k = False
    convolves = True

    part_m: int
    part_n: int
    slices: int

    @classmethod
    def _tiles(cls, tiles: Iterable[Geometry], caps: Caps, is_light: bool = True) -> Iterator[Geometry]:
        shape = largest_matrix_shape(caps, "F32")
        if caps.vendor == "Intel":
            tiles = intel_tiles(cls.kernel, is_light)
        for tile in CPU_TILES if caps.kind == "cpu" else tiles:
            part_m, part_n = tile[2:4]
            spills = caps.vendor == "AMD" and part_m * part_n > MOST_AMD_SUMS * 32
            if shape and part_m <= 4 * shape.m and part_n <= 5 * shape.n and not spills:
                yield tile

    def threads(self, caps: Caps) -> int:
        return self._subgroups * caps.subgroup_size

    def sums_in_half(self, problem: Problem) -> bool:
        return False

    @property
    def _subgroups(self) -> int:
        return self.tile_m // self.part_m * (self.tile_n // self.part_n) * self.slices

    def _with_strips(self, tile_bytes: int, caps: Caps) -> int:
        return max(tile_bytes, self._subgroups * _shape(caps).m * (4 * self.part_n + 32)) + self._shift_bytes + 16

    def _constants(self, problem: Problem, caps: Caps, tile_k: int) -> dict[str, int]:
        sizes = {"TILE_M": self.tile_m, "TILE_N": self.tile_n, "PART_M": self.part_m, "PART_N": self.part_n}
        return sizes | shape_constants(caps, "F32") | {"SLICES": self.slices, "WHOLE_K": problem.k % tile_k == 0}

    def _work(self, caps: Caps, tile_k: int, planes: int, held: int) -> Work:
        area, part = self.tile_m * self.tile_n, self.part_m * self.part_n
        reads = planes * area // part * (self.part_m + self.part_n)
        registers = (planes * part + 16 * (self.part_m + self.part_n)) // caps.subgroup_size + held + 30
        return Work(self.tile_n + (planes - 1) * self.tile_m, reads, tile_k, registers, area * self.slices)


@dataclass(frozen=True)
class Strided(_Sliced):
    kernel = "matmul_strided"

    narrows: bool

    @classmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator[Tiling]:
        is_across = problem.w_transposed or problem.w_across
        is_weighed = is_across and problem.w_type != "F16"
        narrows = problem.x_type != "F16" or is_weighed
        if not ((problem.dense and not problem.gathered) or problem.w_transposed) or (
            is_weighed and problem.has_plain_batches
        ):
            return
        if problem.half_sums and not (is_across or problem.x_across):
            return
        is_light = not is_weighed and problem.w_type != "F32"
        odd_tiles = () if is_across or problem.x_across else ODD_TILES
        for tile in cls._tiles(STRIDED_TILES + odd_tiles, caps, is_light):
            tile_m, tile_n, part_m, part_n, slices = tile
            tiling = cls(tile_m, tile_n, part_m, part_n, slices, narrows)
            pieces = max(tile_m, tile_n) * tiling._tile_k(caps) // 8
            is_even = tile in odd_tiles or tiling.threads(caps) % (max(tile_m, tile_n, tiling._tile_k(caps)) // 8) == 0
            if is_even and pieces <= MOST_LOADS * tiling.threads(caps) and (problem.dense or tile_n >= 32):
                yield tiling

    @property
    def is_narrowed(self) -> bool:
        return self.narrows

    @property
    def k_multiple(self) -> int:
        return max(STEP, 32 * self.slices)

    def reads_across(self, problem: Problem) -> tuple[bool, bool]:
        return not self.narrows, True

    def work(self, problem: Problem, caps: Caps) -> Work:
        tile_k = self._tile_k(caps)
        return self._work(caps, tile_k, 1, (self.tile_m + self.tile_n) * tile_k // (2 * self.threads(caps)))

    def shared_bytes(self, problem: Problem, caps: Caps, split_length: int) -> int:
        tile_k, sides = self._tile_k(caps), zip((self.tile_m, self.tile_n), self._across(problem), strict=True)
        tiles = sum(2 * size * tile_k + 16 * (tile_k if is_across else size) for size, is_across in sides)
        return self._with_strips(tiles, caps)

    def constants(self, problem: Problem, caps: Caps, split_length: int) -> dict[str, int]:
        x_across, w_across = self._across(problem)
        orders = {"X_ACROSS": x_across, "W_ACROSS": w_across, "NARROWED": self.narrows}
        # Overlapping holds twice the matrices, which only NVIDIA's registers have room for, and adds half a round.
        orders["OVERLAPS"] = caps.vendor not in ("AMD", "Intel") and split_length > 4 * self._tile_k(caps)
        return self._constants(problem, caps, self._tile_k(caps)) | orders

    def _across(self, problem: Problem) -> tuple[bool, bool]:
        return problem.x_across and not self.narrows, problem.w_across or problem.w_transposed

    def _tile_k(self, caps: Caps) -> int:
        return 2 * _shape(caps).k * self.slices


@dataclass(frozen=True)
class Bfloat(Strided):
    """The same shader on bfloat16 matrices, which need neither operand scaled."""

    kernel = "matmul_bfloat"
    caution = 1.1  # on large products the direct kernel is further ahead than the model has it

    @classmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator[Tiling]:
        if problem.x_type == problem.w_type == "BF16" and has_bfloat_matrices(caps):
            yield from super().options(problem._replace(x_type="F16", w_type="F16", half_sums=False), caps)

    def as_seen(self, problem: Problem) -> Problem:
        return problem._replace(x_type="F16", w_type="F16")


@dataclass(frozen=True)
class Split(_Sliced):
    kernel = "matmul_split"

    @classmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator[Tiling]:
        for tile in cls._tiles(SPLIT_TILES, caps) if not problem.gathered else ():
            tiling, shape = cls(*tile), _shape(caps)
            matrices = tiling.part_m * tiling.part_n // (shape.m * shape.n)
            if matrices <= 8 and tiling._loads(caps) <= MOST_LOADS:
                yield tiling

    @property
    def is_narrowed(self) -> bool:
        return False

    def longest_split(self, caps: Caps) -> int:
        return longest_sum(caps) // 2  # in case every sum is done again, in plain arithmetic

    def product_rate(self, problem: Problem, caps: Caps) -> float:
        return super().product_rate(problem, caps) / 3

    def work(self, problem: Problem, caps: Caps) -> Work:
        return self._work(caps, _shape(caps).k * self.slices, 2, 10 * self._loads(caps))

    def shared_bytes(self, problem: Problem, caps: Caps, split_length: int) -> int:
        row_bytes = 4 * _shape(caps).k * self.slices + 16
        return self._with_strips(self._buffers * (self.tile_m + self.tile_n) * row_bytes, caps)

    def constants(self, problem: Problem, caps: Caps, split_length: int) -> dict[str, int]:
        return self._constants(problem, caps, _shape(caps).k * self.slices) | {"BUFFERS": self._buffers}

    @property
    def _buffers(self) -> int:
        """The largest tile has a unit to itself anyway. A second buffer would keep smaller ones from sharing theirs."""
        return 2 if self.tile_m * self.tile_n >= 128 * 128 else 1

    def _loads(self, caps: Caps) -> int:
        pieces = _shape(caps).k * self.slices // 8
        return sum(ceil_div(rows * pieces, self.threads(caps)) for rows in (self.tile_m, self.tile_n))
