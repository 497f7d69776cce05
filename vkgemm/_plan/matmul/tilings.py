"""The five product kernels: for each, its parameters, what they cost in shared memory, and the sets worth trying."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from vkgemm._caps import Caps, MatrixShape
from vkgemm._dtypes import SHADER_TYPES
from vkgemm._formats import FORMATS
from vkgemm._plan.matmul.narrowing import Order
from vkgemm._plan.matmul.problem import Problem
from vkgemm._plan.plan import ceil_div, next_power_of_two

STEP = 128  # splits of k, and narrowed rows, are whole multiples of this


@dataclass(frozen=True)
class Tiling(ABC):
    kernel: ClassVar[str]
    path: ClassVar[str]
    uses_matrices: ClassVar[bool] = True

    tile_m: int
    tile_n: int

    @classmethod
    @abstractmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator["Tiling"]:
        """The parameters worth trying."""

    @abstractmethod
    def threads(self, caps: Caps) -> int: ...

    @abstractmethod
    def shared_bytes(self, problem: Problem, caps: Caps, split_length: int) -> int: ...

    @abstractmethod
    def constants(self, problem: Problem, caps: Caps, split_length: int) -> dict[str, int]: ...

    def narrowed_order(self, problem: Problem) -> Order | None:
        """How the pass before this kernel must lay out x, if there is one."""
        return Order.ROW_MAJOR if self.uses_matrices else None

    @property
    def k_multiple(self) -> int:
        return STEP

    @property
    def _shift_bytes(self) -> int:
        return 4 * (self.tile_m + self.tile_n)


def _sums_type(problem: Problem) -> str:
    return "F16" if problem.half_sums else "F32"


@dataclass(frozen=True)
class Matvec(Tiling):
    kernel = "matvec"
    path = "matvec"
    uses_matrices = False

    slices: int

    @classmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator[Tiling]:
        tile_m = 1 if problem.m == 1 else 2 if problem.m == 2 else 4
        for tile_n in (16, 32) if problem.quantized else (2, 4, 8):
            for slices in (2, 4, 8, 16):
                yield cls(tile_m, tile_n, slices)

    def threads(self, caps: Caps) -> int:
        return 32 * self.slices

    def shared_bytes(self, problem: Problem, caps: Caps, split_length: int) -> int:
        return 4 * self.threads(caps) // min(self._least_subgroup(caps), 32) * self.tile_m * self.tile_n

    def constants(self, problem: Problem, caps: Caps, split_length: int) -> dict[str, int]:
        constants = {"TILE_M": self.tile_m, "TILE_N": self.tile_n}
        if not problem.quantized:
            constants |= {"SHARE_PIECES": 1, "SUBGROUP_SIZE": self._least_subgroup(caps)}
        return constants | {"X_TYPE": SHADER_TYPES[problem.x_type]}

    @staticmethod
    def _least_subgroup(caps: Caps) -> int:
        return caps.subgroup_size if caps.subgroup_sizes else 4


@dataclass(frozen=True)
class Plain(Tiling):
    kernel = "matmul_plain"
    path = "plain"
    uses_matrices = False

    tile_k: int
    part_m: int
    part_n: int
    buffers: int

    @classmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator[Tiling]:
        yield cls(16, 64, 32, 4, 4, 1)
        yield cls(64, 64, 16, 8, 4, 1)
        if caps.kind != "cpu":  # there, large unrolled tiles only slow the compiler
            yield cls(128, 128, 16, 8, 8, 2)
            yield cls(128, 128, 8, 16, 8, 2)
            yield cls(128, 128, 8, 8, 16, 2)
            yield cls(64, 128, 8, 8, 16, 2)

    def threads(self, caps: Caps) -> int:
        return self.tile_m // self.part_m * (self.tile_n // self.part_n)

    def shared_bytes(self, problem: Problem, caps: Caps, split_length: int) -> int:
        return 4 * self.buffers * self.tile_k * (self.tile_m + self.tile_n)

    def constants(self, problem: Problem, caps: Caps, split_length: int) -> dict[str, int]:
        return {
            "TILE_M": self.tile_m,
            "TILE_N": self.tile_n,
            "TILE_K": self.tile_k,
            "PART_M": self.part_m,
            "PART_N": self.part_n,
            "BUFFERS": self.buffers,
            "X_TYPE": SHADER_TYPES[problem.x_type],
            "W_TRANSPOSED": problem.w_transposed,
        }


@dataclass(frozen=True)
class Staged(Tiling):
    kernel = "matmul_coopmat"
    path = "coopmat"

    tile_k: int
    part_m: int
    part_n: int

    @classmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator[Tiling]:
        shape = cls.shape(problem, caps)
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

    @staticmethod
    def shape(problem: Problem, caps: Caps) -> MatrixShape | None:
        usable = [
            shape
            for shape in caps.matrix_shapes
            if (shape.operands, shape.sums) == ("F16", _sums_type(problem)) and {shape.m, shape.n, shape.k} <= {8, 16}
        ]
        return max(usable, key=lambda shape: shape.m * shape.n * shape.k, default=None)

    def threads(self, caps: Caps) -> int:
        return self._parts * caps.subgroup_size

    def shared_bytes(self, problem: Problem, caps: Caps, split_length: int) -> int:
        return (self.tile_m + self.tile_n) * (2 * self.tile_k + 16) + self._parts * 1024 + self._shift_bytes

    def constants(self, problem: Problem, caps: Caps, split_length: int) -> dict[str, int]:
        shape = self.shape(problem, caps)
        assert shape is not None
        return {
            "TILE_M": self.tile_m,
            "TILE_N": self.tile_n,
            "TILE_K": self.tile_k,
            "PART_M": self.part_m,
            "PART_N": self.part_n,
            "SHAPE_M": shape.m,
            "SHAPE_N": shape.n,
            "SHAPE_K": shape.k,
        }

    @property
    def _parts(self) -> int:
        return self.tile_m // self.part_m * (self.tile_n // self.part_n)


# tile_m, tile_n, part_m, part_n, slices, x_ahead
DIRECT_TILES = [
    (8, 16, 8, 16, 4, 4),
    (8, 16, 8, 16, 8, 4),
    (8, 16, 8, 16, 16, 4),
    (8, 32, 8, 32, 4, 4),
    (16, 16, 16, 16, 8, 8),
    (16, 16, 16, 16, 4, 8),
    (16, 32, 16, 32, 4, 8),
    (16, 32, 16, 32, 8, 8),
    (16, 32, 16, 32, 16, 0),
    (32, 32, 32, 32, 4, 8),
    (32, 32, 32, 32, 8, 0),
    (32, 32, 32, 32, 8, 8),
    (32, 32, 32, 32, 16, 0),
    (32, 64, 32, 32, 4, 0),
    (32, 128, 32, 32, 1, 8),
    (64, 32, 64, 32, 8, 8),
    (64, 64, 64, 32, 4, 8),
    (64, 128, 64, 32, 2, 8),
    (64, 128, 64, 32, 1, 8),
    (64, 256, 64, 32, 1, 8),
    (128, 128, 64, 32, 1, 8),
    (96, 256, 48, 64, 1, 6),
    (32, 256, 32, 64, 1, 8),
]
DENSE_DIRECT_TILES = [
    (128, 128, 128, 32, 1, 8),
    (128, 128, 128, 32, 2, 8),
    (128, 128, 64, 64, 2, 8),
    (128, 128, 64, 64, 1, 8),
]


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
        own_rows = next_power_of_two(problem.m)
        for tile_n, part_n, slices in ((16, 16, 4), (16, 16, 8), (16, 16, 16), (32, 32, 8), (32, 32, 16), (128, 32, 2)):
            if own_rows <= min(8, slices * tile_n // part_n):
                yield cls(8, tile_n, 8, part_n, slices, 0, own_rows=own_rows)
        for tile_m, tile_n, part_m, part_n, slices, x_ahead in DIRECT_TILES + DENSE_DIRECT_TILES * (
            not problem.quantized
        ):
            # Dense weights take four registers a piece, so large parts hold fewer pieces at a time.
            pieces = 4 if problem.quantized or part_m * part_n <= 512 else 1 if part_m > 64 else 2
            yield cls(tile_m, tile_n, part_m, part_n, slices, x_ahead, pieces)

    def threads(self, caps: Caps) -> int:
        return 32 * self.slices * (self.tile_m // self.part_m) * (self.tile_n // self.part_n)

    def shared_bytes(self, problem: Problem, caps: Caps, split_length: int) -> int:
        sums = self.threads(caps) // 32 * (self.own_rows or 8) * (self.part_n + 4) * 4
        return sums + 2 * self.own_rows * split_length + 16 + self.threads(caps) + self._shift_bytes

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
        if not problem.quantized:
            constants["SHARE_PIECES"] = self.share_pieces
        if self.own_rows:
            steps = ceil_div(split_length, 32 * self.share_pieces)
            constants |= {"OWN_ROWS": self.own_rows, "OWN_STEPS": steps, "X_TYPE": SHADER_TYPES[problem.x_type]}
        return constants

    def narrowed_order(self, problem: Problem) -> Order | None:
        return None if self.own_rows else Order.LANES_QUANTIZED if problem.quantized else Order.LANES_DENSE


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

    def shared_bytes(self, problem: Problem, caps: Caps, split_length: int) -> int:
        chunk_bytes = 24 + 16 * bool(FORMATS[problem.w_type].high_bytes) if problem.quantized else 0
        staged = self.tile_n * self.tile_k * self.unrolled // 32 * chunk_bytes + 16
        return caps.coopmat2_reserved_shared_memory + staged + 4 * self.tile_n + self._shift_bytes

    def constants(self, problem: Problem, caps: Caps, split_length: int) -> dict[str, int]:
        return {
            "TILE_M": self.tile_m,
            "TILE_N": self.tile_n,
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
            and self.tile_n % shape.m == self.tile_m % shape.n == self.tile_k % shape.k == 0
            and max(self.tile_m, self.tile_n, self.tile_k) <= caps.coopmat2_max_dimension
        )


TILINGS: tuple[type[Tiling], ...] = (Tensor, Direct, Staged, Plain, Matvec)
