"""The product kernels on cooperative matrices."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from vkgemm._core.caps import Caps, MatrixShape
from vkgemm._core.dtypes import SHADER_TYPES
from vkgemm._plan.matmul.narrowing import Order
from vkgemm._plan.matmul.problem import Problem
from vkgemm._plan.matmul.tiling import STEP, PartedTiling, Tiling, Work
from vkgemm._plan.paths import largest_matrix_shape, shape_constants
from vkgemm._plan.plan import ceil_div, next_power_of_two
from vkgemm._plan.rates import rates_of
from vkgemm._weights.formats import FORMATS, GROUP_FORMATS

# tile_m, tile_n, part_m, part_n, slices, x_ahead. Larger parts than 64 x 32 spill registers.
DIRECT_TILES = (
    *((8, 16, 8, 16, slices, 4) for slices in (4, 8, 16)),
    (16, 16, 16, 16, 8, 8),
    (16, 32, 16, 32, 4, 8),
    (16, 32, 16, 32, 16, 0),
    (32, 32, 32, 32, 4, 8),
    (32, 32, 32, 32, 16, 0),
    (32, 64, 32, 32, 4, 0),
    (32, 128, 32, 32, 1, 8),
    *((64, 256 // slices, 64, 32, slices, 8) for slices in (2, 4, 8)),
    (64, 128, 64, 32, 1, 8),
)
DENSE_DIRECT_TILES = (*DIRECT_TILES, (64, 256, 64, 32, 1, 8))
# tile_n, slices, the fewest elements of x that pay for the workgroup's start, and the longest k that it streams well.
OWN_ROWS_TILES = (
    (16, 8, 0, math.inf),
    (16, 16, 0, math.inf),
    (32, 8, 12288, math.inf),
    (32, 16, 12288, math.inf),
    (64, 4, 0, math.inf),
    (128, 2, 0, 2048),
)
MOST_OWN_PIECES = 8  # that one invocation holds while it narrows x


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

    def work(self, problem: Problem) -> Work:
        area = self.tile_m * self.tile_n
        return Work(self.tile_n, self._operand_reads, self.tile_k, self.part_m * self.part_n // 20 + 64, area)

    def shared_bytes(self, problem: Problem, caps: Caps, split_length: int) -> int:
        return (self.tile_m + self.tile_n) * (2 * self.tile_k + 16) + self._parts * 1024 + self._shift_bytes

    def constants(self, problem: Problem, caps: Caps, split_length: int) -> dict[str, int]:
        return super().constants(problem, caps, split_length) | shape_constants(caps, _sums_type(problem))


@dataclass(frozen=True)
class Direct(Tiling):
    kernel = "matmul_direct"
    path = "coopmat"

    part_m: int
    part_n: int
    slices: int
    x_ahead: int
    share_pieces: int = 4
    own_rows: int = 0  # rows of x that the kernel narrows by itself

    @classmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator[Tiling]:
        if caps.lane_orders is None:
            return
        own_rows = min(next_power_of_two(problem.m), 8)
        for tile_n, slices, least_x, most_k in OWN_ROWS_TILES if problem.m <= 64 and not problem.gathered else ():
            # Wide tiles save reads of x, but not enough to make up for an idle unit.
            is_too_wide = tile_n > 32 and problem.batches * problem.n < tile_n * rates_of(caps).units
            if least_x <= problem.k * own_rows and problem.k <= most_k and not is_too_wide:
                yield cls(8, tile_n, 8, min(tile_n, 32), slices, 0, own_rows=own_rows)
        for tile_m, tile_n, part_m, part_n, slices, x_ahead in DENSE_DIRECT_TILES if problem.dense else DIRECT_TILES:
            # Dense weights take four registers a piece, so large parts hold fewer pieces at a time.
            pieces = 2 if problem.dense and part_m * part_n > 512 else 4
            yield cls(tile_m, tile_n, part_m, part_n, slices, x_ahead, pieces)

    @property
    def takes_prologue(self) -> bool:
        return self.own_rows > 0

    def longest_split(self, caps: Caps) -> int:
        return (
            8 * MOST_OWN_PIECES * self.threads(caps) // self.own_rows if self.own_rows else super().longest_split(caps)
        )

    def work(self, problem: Problem) -> Work:
        registers = 40 + 3 * self.part_m * self.part_n // 32 + self.part_n // 2 + 40 * bool(self.own_rows)
        return Work(
            decodes=self.tile_n * self.tile_m // self.part_m,
            operand_reads=self.tile_m * self.tile_n // self.part_n,
            round_length=32 * self.share_pieces * self.slices,
            registers=registers,
            finished_sums=(self.own_rows or self.tile_m) * self.tile_n * self.slices,
        )

    def threads(self, caps: Caps) -> int:
        return 32 * self.slices * (self.tile_m // self.part_m) * (self.tile_n // self.part_n)

    def shared_bytes(self, problem: Problem, caps: Caps, split_length: int) -> int:
        sums = self.threads(caps) // 32 * (self.own_rows or 8) * (self.part_n + 4) * 4
        return sums + 2 * self.own_rows * split_length + 16 + 3 * self.threads(caps) // 2 + self._shift_bytes

    def constants(self, problem: Problem, caps: Caps, split_length: int) -> dict[str, int]:
        assert caps.lane_orders is not None
        constants = {
            "FRAGMENTS_N": self.part_n // 16,
            "FRAGMENTS_M": self.part_m // 8,
            "SUBGROUPS_N": self.tile_n // self.part_n,
            "SUBGROUPS_M": self.tile_m // self.part_m,
            "X_AHEAD": self.x_ahead,
            "A_ORDER": caps.lane_orders.a,
            "B_ORDER": caps.lane_orders.b,
            "SUMS_ORDER": caps.lane_orders.half_sums if problem.half_sums else caps.lane_orders.sums,
        }
        if problem.dense:
            constants["SHARE_PIECES"] = self.share_pieces
        if not problem.quantized:
            constants["PAIRED"] = problem.w_type != "F32"  # whose one piece is two loads already
        if self.own_rows:
            steps = ceil_div(split_length, 32 * self.share_pieces)
            constants |= {"OWN_ROWS": self.own_rows, "OWN_STEPS": steps, "X_TYPE": SHADER_TYPES[problem.x_type]}
        return constants

    def narrowed_order(self, problem: Problem) -> Order | None:
        if self.own_rows:
            return None
        if problem.dense:
            return Order.LANES_OF_1 if problem.w_type == "F32" else Order.LANES_OF_2
        return Order.LANES_OF_4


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

    def work(self, problem: Problem) -> Work:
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
