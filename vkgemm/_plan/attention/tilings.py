"""The four attention kernels: for each, its parameters, what they cost, and the sets worth trying."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from vkgemm._core.caps import Caps
from vkgemm._plan.atom import Atom, atom_for
from vkgemm._plan.attention.problem import Problem, element_bytes
from vkgemm._plan.paths import largest_matrix_shape, shape_constants
from vkgemm._plan.plan import ceil_div, round_up
from vkgemm._weights.formats import CHUNK_WEIGHTS, FORMATS

MOST_LOADS = 16  # of keys, or of values, that one invocation holds (shaders/attention/half_tiles.glsl)
SMALL_SHARED_BYTES = 64  # the IQ4 table


@dataclass(frozen=True)
class Tiling(ABC):
    kernel: ClassVar[str]
    path: ClassVar[str]

    tile_rows: int
    tile_keys: int
    v_part: int

    @classmethod
    @abstractmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator["Tiling"]:
        """The parameters worth trying."""

    @abstractmethod
    def threads(self, caps: Caps) -> int: ...

    @abstractmethod
    def shared_bytes(self, problem: Problem, caps: Caps) -> int: ...

    @abstractmethod
    def registers(self, problem: Problem, caps: Caps) -> int:
        """Of each invocation, roughly."""

    @abstractmethod
    def constants(self, caps: Caps) -> dict[str, int]: ...

    @property
    def parts(self) -> int:
        """The partial results that a workgroup gives for each row."""
        return 1

    def module(self, caps: Caps) -> str:
        return self.kernel

    def loads(self, problem: Problem, caps: Caps) -> tuple[int, ...]:
        """The loads of keys and of values that each invocation holds for a tile."""
        sides = ((round_up(problem.d, 16), problem.k_type), (self.v_part, problem.v_type))
        return tuple(ceil_div(self.tile_keys * width, _load_length(type) * self.threads(caps)) for width, type in sides)

    def _fetch_registers(self, problem: Problem, caps: Caps) -> int:
        words = (math.ceil(_load_length(type) * element_bytes(type) / 4) for type in (problem.k_type, problem.v_type))
        return sum(count * each for count, each in zip(self.loads(problem, caps), words, strict=True))

    def _tile_bytes(self, problem: Problem, caps: Caps, one_buffer: bool) -> int:
        pitches = (round_up(problem.d, 16) + 8, self.v_part + 8)
        return 2 * self.tile_keys * (max(pitches) if one_buffer else sum(pitches)) + 2 * self.threads(caps)


def _load_length(type: str) -> int:
    return CHUNK_WEIGHTS if type in FORMATS else 8


def _even_part(problem: Problem, most: int, multiple: int) -> int:
    """The width of the fewest equal parts into which the values' columns must be cut."""
    return round_up(ceil_div(problem.dv, ceil_div(problem.dv, most)), max(multiple, _load_length(problem.v_type)))


@dataclass(frozen=True)
class Direct(Tiling):
    kernel = "attention_direct"
    path = "coopmat"

    lane_rows: int
    slices: int
    one_buffer: bool

    @classmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator[Tiling]:
        atom = atom_for(caps)
        if atom is None or problem.d > 256:
            return
        widths = (32,) if caps.kind == "cpu" else (128, 256)
        for v_part in {_even_part(problem, width, atom.other_height) for width in widths}:
            for subgroups, part_keys, lane_rows, slices, one_buffer in _direct_tiles(atom, caps):
                # Any wider, and four rows spill in the hottest loop.
                if lane_rows < 4 or problem.d + v_part <= 128:
                    rows = subgroups * lane_rows * atom.row_span
                    yield cls(rows, part_keys * slices, v_part, lane_rows, slices, one_buffer)

    @property
    def parts(self) -> int:
        return self.slices

    def module(self, caps: Caps) -> str:
        return self.kernel + _atom(caps).module_suffix

    def threads(self, caps: Caps) -> int:
        return _atom(caps).row_lanes * self.tile_rows // self.lane_rows * self.slices

    def shared_bytes(self, problem: Problem, caps: Caps) -> int:
        return self._tile_bytes(problem, caps, self.one_buffer)

    def registers(self, problem: Problem, caps: Caps) -> int:
        atom = _atom(caps)
        held = (self.v_part + self.tile_keys // self.slices) // atom.row_lanes + problem.d // atom.k_lanes // 2
        return self.lane_rows * held + self._fetch_registers(problem, caps) + 30

    def constants(self, caps: Caps) -> dict[str, int]:
        return _atom(caps).constants() | {
            "LANE_ROWS": self.lane_rows,
            "ONE_BUFFER": self.one_buffer,
            "PART_KEYS": self.tile_keys // self.slices,
            "SLICES": self.slices,
        }


def _atom(caps: Caps) -> Atom:
    atom = atom_for(caps)
    assert atom is not None
    return atom


def _direct_tiles(atom: Atom, caps: Caps) -> Iterable[tuple[int, int, int, int, bool]]:
    """Subgroups with rows of their own, each one's keys in a tile, lane_rows, slices and one_buffer."""
    if caps.kind == "cpu":  # there, each unrolled product costs the compiler a tenth of a second
        return ((1, 16, 1, 2, True), (4, 16, 1, 1, False))
    if atom.fragment_rows == 2:
        return (
            (1, 16, 1, 1, True),
            (1, 16, 2, 2, True),
            (2, 16, 2, 2, True),
            (4, 32, 2, 1, False),
            (8, 48, 2, 1, True),
            (8, 32, 2, 1, False),
            (8, 64, 2, 1, False),
            (4, 32, 4, 1, False),
        )
    keys = min(16 * atom.row_lanes, 32)
    return ((1, 16, 1, 2, True), (2, 16, 1, 2, True), (4, keys, 1, 1, False), (8, keys, 1, 1, False))


@dataclass(frozen=True)
class Staged(Tiling):
    kernel = "attention_coopmat"
    path = "coopmat"

    @classmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator[Tiling]:
        shape = largest_matrix_shape(caps, "F32")
        if shape is None or not shape.m <= caps.subgroup_size <= shape.m * shape.n:
            return
        # On a CPU, each unrolled product costs the compiler a tenth of a second.
        v_part = _even_part(problem, 32 if caps.kind == "cpu" else 8 * shape.n, shape.n)
        for subgroups in (1, 4) if caps.kind == "cpu" else (1, 2, 4, 8):
            for keys in (16,) if caps.kind == "cpu" else (16, 32):
                if keys * shape.m <= 16 * caps.subgroup_size:
                    yield cls(subgroups * shape.m, keys, v_part)

    def threads(self, caps: Caps) -> int:
        return self.tile_rows // shape_constants(caps, "F32")["SHAPE_M"] * caps.subgroup_size

    def shared_bytes(self, problem: Problem, caps: Caps) -> int:
        row_bytes = 2 * (round_up(problem.d, 16) + 8) + 6 * self.tile_keys + 32
        return self._tile_bytes(problem, caps, one_buffer=True) + self.tile_rows * row_bytes

    def registers(self, problem: Problem, caps: Caps) -> int:
        sums = self.tile_rows * (self.v_part + 2 * self.tile_keys) // self.threads(caps)
        return sums + self._fetch_registers(problem, caps) + 30

    def constants(self, caps: Caps) -> dict[str, int]:
        return {
            "TILE_ROWS": self.tile_rows,
            "TILE_KEYS": self.tile_keys,
            **shape_constants(caps, "F32"),
            "ONE_BUFFER": True,
        }


@dataclass(frozen=True)
class Tensor(Tiling):
    kernel = "attention_coopmat2"
    path = "coopmat2"

    @classmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator[Tiling]:
        granular = any(
            (shape.operands, shape.sums, shape.invocations) == ("F16", "F32", 128) and shape.divides(32, 16, 16)
            for shape in caps.workgroup_shapes
        )
        if granular and problem.d <= min(caps.coopmat2_max_dimension, 1024):
            for rows, keys in ((32, 16), (32 if problem.rows <= 32 else 64, 64)):
                yield cls(rows, keys, _even_part(problem, 128, 16))

    def threads(self, caps: Caps) -> int:
        return 128

    def shared_bytes(self, problem: Problem, caps: Caps) -> int:
        return caps.coopmat2_reserved_shared_memory + 24 * self.tile_rows + 2 * self.threads(caps)

    def registers(self, problem: Problem, caps: Caps) -> int:
        return self.tile_rows * (self.v_part + problem.d // 2 + 3 * self.tile_keys) // 128 + 50

    def constants(self, caps: Caps) -> dict[str, int]:
        return {"TILE_ROWS": self.tile_rows, "TILE_KEYS": self.tile_keys}


@dataclass(frozen=True)
class Plain(Tiling):
    kernel = "attention_plain"
    path = "plain"

    part_rows: int
    row_threads: int
    chunk_d: int
    chunk_keys: int

    @classmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator[Tiling]:
        v_part = _even_part(problem, 128, 8)
        yield cls(4, 64, v_part, 1, 32, 32, 16)
        yield cls(16, 32, v_part, 2, 16, 32, 16)
        if caps.kind != "cpu":  # there, large unrolled tiles only slow the compiler
            yield cls(64, 64, v_part, 8, 16, 32, 8)
            yield cls(128, 64, v_part, 8, 16, 32, 16)

    def threads(self, caps: Caps) -> int:
        return self.tile_rows // self.part_rows * self.row_threads

    def shared_bytes(self, problem: Problem, caps: Caps) -> int:
        scoring = (self.tile_rows + self.tile_keys) * (self.chunk_d + 4)
        weights = self.tile_rows * (self.tile_keys + 4)
        parts_end = max(scoring, weights) + self.tile_rows * self.row_threads
        return 4 * max(parts_end, weights + self.chunk_keys * self.v_part) + 12 * self.tile_rows + 8

    def registers(self, problem: Problem, caps: Caps) -> int:
        return self.tile_rows * (self.v_part + self.tile_keys) // self.threads(caps) + 2 * self.part_rows + 60

    def loads(self, problem: Problem, caps: Caps) -> tuple[int, ...]:
        return (0,)

    def constants(self, caps: Caps) -> dict[str, int]:
        return {
            "PART_ROWS": self.part_rows,
            "PART_KEYS": self.tile_keys // self.row_threads,
            "ROW_THREADS": self.row_threads,
            "CHUNK_D": self.chunk_d,
            "CHUNK_KEYS": self.chunk_keys,
            "UNROLLED": 1 if caps.kind == "cpu" else self.chunk_keys // 4,
        }


TILINGS = (Tensor, Direct, Staged, Plain)
