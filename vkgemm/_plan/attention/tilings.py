"""The four attention kernels: for each, its parameters, what they cost, and the sets worth trying."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from vkgemm._core.caps import Caps
from vkgemm._plan.atom import Atom, atom_for
from vkgemm._plan.attention.problem import Problem, element_bytes
from vkgemm._plan.paths import LANELESS_PATHS, largest_matrix_shape, shape_constants
from vkgemm._plan.plan import ceil_div, round_up
from vkgemm._plan.rates import has_few_registers, lanes_for
from vkgemm._weights.formats import CHUNK_WEIGHTS, FORMATS

MOST_LOADS = 16  # of keys, or of values, that one invocation holds (shaders/attention/half_tiles.glsl)
SMALL_SHARED_BYTES = 72  # the IQ4 table, and the least array of a head's parts
# Subgroups, keys, and whether the values take the keys' place in shared memory.
STAGED_TILES = (
    (1, 16, True),
    (1, 32, True),
    (2, 32, True),
    (4, 16, True),
    (4, 32, True),
    (8, 32, False),
    (8, 48, False),
)
SPLIT_STAGED_TILES = (*STAGED_TILES, (2, 16, True))  # split queries may leave no room for four subgroups
CPU_STAGED_TILES = ((1, 16, True), (4, 16, False))
# Rows, keys, invocations, and the same.
TENSOR_TILES = (
    (16, 32, 32, True),
    (32, 16, 128, True),
    (32, 64, 128, True),
    (64, 32, 128, False),
    (128, 32, 256, False),
    (128, 64, 256, False),
)


@dataclass(frozen=True)
class Tiling(ABC):
    kernel: ClassVar[str]
    path: ClassVar[str]
    caution: ClassVar[float] = 1  # multiplies the estimate, where the model is known to flatter a kernel
    scales_late: ClassVar[bool] = True  # whether it can take LATE_SCALE (shaders/attention/ranges.glsl)
    redoes_rows_apart: ClassVar[bool] = False  # in a dispatch of their own (shaders/attention/second_pass.glsl)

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
    def constants(self, problem: Problem, caps: Caps) -> dict[str, int]: ...

    @property
    def parts(self) -> int:
        """The partial results that a workgroup gives for each row."""
        return 1

    @property
    def score_copies(self) -> int:
        """The subgroups that each take the softmax of the same scores."""
        return 1

    def module(self, caps: Caps) -> str:
        return self.kernel

    def waits(self, problem: Problem) -> int:
        """For memory, in one tile."""
        return 1

    def rows_for_each_read(self, caps: Caps) -> int:
        """Those that share one read of a key or value from shared memory."""
        return max(self.tile_rows * self.parts * caps.subgroup_size // self.threads(caps), 8)

    def lanes(self, problem: Problem, caps: Caps) -> int:
        if self.path not in LANELESS_PATHS:
            return caps.subgroup_size
        return lanes_for(caps, self.registers(problem, caps), self.threads(caps))

    def loads(self, problem: Problem, caps: Caps) -> tuple[int, ...]:
        """The loads of keys and of values that each invocation holds for a tile."""
        sides = ((round_up(problem.d, 16), problem.k_type), (self.v_part, problem.v_type))
        return tuple(ceil_div(self.tile_keys * width, _load_length(type) * self.threads(caps)) for width, type in sides)

    def fetch_registers(self, problem: Problem, caps: Caps) -> int:
        words = (math.ceil(_load_length(type) * element_bytes(type) / 4) for type in (problem.k_type, problem.v_type))
        return sum(count * each for count, each in zip(self.loads(problem, caps), words, strict=True))

    def _tile_bytes(self, problem: Problem, caps: Caps, one_buffer: bool, turns_values: bool = False) -> int:
        keys = self.tile_keys * (problem.k_terms * round_up(problem.d, 16) + 8)
        spare_pieces = self.v_part * (self.v_part <= 256) if turns_values else self.tile_keys
        values = self.v_part * self.tile_keys + 8 * spare_pieces
        small = 2 * self.threads(caps) + 4 * self.parts * self.tile_rows  # exponents, and which rows are deferred
        return 2 * (max(keys, values) if one_buffer else keys + values) + small


def amd_registers(threads: int) -> int:
    """The most that RADV gives each invocation of such a workgroup."""
    return min(255, (96 << 10) // threads)


def _split_constants(problem: Problem) -> dict[str, int]:
    return {"Q_SPLIT": problem.q_terms > 1, "K_SPLIT": problem.k_terms > 1}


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
                # Split queries make a lane's second row dear, which one tile of few queries would leave empty.
                if problem.q_terms > 1 and slices > 1 and lane_rows > 1 and problem.rows <= atom.row_span:
                    continue
                # Any wider, and four rows spill in the hottest loop. 48 keys pay only where 64 do not fit.
                q_width, k_width = (terms * problem.d + v_part for terms in (problem.q_terms, problem.k_terms))
                if (lane_rows < 4 or q_width <= 128) and (part_keys != 48 or k_width > 256):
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
        turns_values = _atom(caps).owns_b and not self._shares_tile(problem, caps)
        return self._tile_bytes(problem, caps, self.one_buffer, turns_values)

    def registers(self, problem: Problem, caps: Caps) -> int:
        atom, parts = _atom(caps), self.score_copies
        query = problem.q_terms * problem.d // atom.k_lanes // 2 // parts
        held = self.lane_rows * ((self.v_part // parts + self.tile_keys // self.slices) // atom.row_lanes + query)
        if has_few_registers(caps):
            return min(held + self._other_intel_registers(problem, caps), 255)  # so that a forced path finds a tile
        return held + self.fetch_registers(problem, caps) + 34

    def _other_intel_registers(self, problem: Problem, caps: Caps) -> int:
        """Fitted to what its compiler finds live with every option on, less 20 that can wait in memory for the end."""
        widths = (8 if type in ("F32", "BF16") else 4 for type in (problem.k_type, problem.v_type))
        fetched = sum(count * width for count, width in zip(self.loads(problem, caps), widths, strict=True))
        has_uneven_loads = self.threads(caps).bit_count() > 1
        return 56 + fetched + 12 * (not problem.has_half_cache) + 4 * problem.is_paged + 4 * has_uneven_loads

    def constants(self, problem: Problem, caps: Caps) -> dict[str, int]:
        return {
            **_atom(caps).constants(),
            **_split_constants(problem),
            "LANE_ROWS": self.lane_rows,
            "ONE_BUFFER": self.one_buffer,
            "PART_KEYS": self.tile_keys // self.slices,
            "SLICES": self.slices,
            **({} if self._fetches_ahead(problem, caps) else {"FETCHES_AHEAD": False}),
        }

    def _shares_tile(self, problem: Problem, caps: Caps) -> bool:
        return False

    def _fetches_ahead(self, problem: Problem, caps: Caps) -> bool:
        """Whether the next tile has room to wait in registers."""
        if has_few_registers(caps):
            return problem.has_half_cache and not problem.is_paged
        if caps.vendor == "AMD" and problem.q_terms > 1:  # RADV then needs up to a third more than our estimate
            return 4 * self.registers(problem, caps) <= 3 * amd_registers(self.threads(caps))
        return True


@dataclass(frozen=True)
class Wide(Direct):
    """For heads that are too wide for one subgroup's registers, so that several each take a part."""

    head_parts: int

    @classmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator[Tiling]:
        atom = atom_for(caps)
        if atom is None:
            return
        if has_few_registers(caps):
            yield from cls._in_small_parts(problem, atom)
        if problem.d <= 128:
            return
        steps = round_up(problem.d, 16) // atom.depth
        for parts in (2, 4, 6 if steps % 8 else 8):
            v_part = round_up(problem.dv, parts * max(atom.other_height, _load_length(problem.v_type)))
            if steps % parts or steps > 16 * parts or v_part > 32 * parts * atom.other_height:
                continue
            for subgroups, keys, lane_rows in _wide_tiles(atom, caps):
                yield cls(subgroups * lane_rows * atom.row_span, keys, v_part, lane_rows, 1, True, parts)

    @classmethod
    def _in_small_parts(cls, problem: Problem, atom: Atom) -> Iterator[Tiling]:
        """Where registers are few, even a head of 64 is wide. A part takes one or two steps along it."""
        steps = round_up(problem.d, 16) // atom.depth
        for parts in (steps // each for each in (1, 2) if steps % each == 0 and steps > each):
            multiple = math.lcm(parts * atom.other_height, _load_length(problem.v_type))
            for v_part in sorted({_even_part(problem, parts * columns, multiple) for columns in (16, 32)}):
                for subgroups in (1, 2, 4, 8):
                    yield cls(subgroups * atom.row_span, 16, v_part, 1, 1, True, parts)

    @property
    def score_copies(self) -> int:
        return self.head_parts

    def threads(self, caps: Caps) -> int:
        return super().threads(caps) * self.head_parts

    def shared_bytes(self, problem: Problem, caps: Caps) -> int:
        return super().shared_bytes(problem, caps) + 4 * self.head_parts * self.tile_rows * self.tile_keys

    def rows_for_each_read(self, caps: Caps) -> int:
        return max(self.lane_rows * _atom(caps).row_span, 8)

    def loads(self, problem: Problem, caps: Caps) -> tuple[int, ...]:
        keys, values = super().loads(problem, caps)
        return keys, 0 if self._shares_tile(problem, caps) else values

    def constants(self, problem: Problem, caps: Caps) -> dict[str, int]:
        own = {"HEAD_PARTS": self.head_parts, "V_IN_K": self._shares_tile(problem, caps)}
        return super().constants(problem, caps) | own

    def _shares_tile(self, problem: Problem, caps: Caps) -> bool:
        """Some lane orders need the values' rows in another order than the keys'."""
        is_in_order = _atom(caps).constants()["VALUE_ROW_TABLE"] == 0x3210
        return problem.values_in_keys and round_up(problem.dv, self.v_part) <= problem.d and is_in_order


def _wide_tiles(atom: Atom, caps: Caps) -> Iterable[tuple[int, int, int]]:
    """The subgroups for each part, the keys in a tile, and lane_rows."""
    if caps.kind == "cpu":
        return ((1, 16, 1),)
    if atom.fragment_rows == 2:
        return (
            (1, 16, 1),
            (1, 32, 1),
            (1, 16, 2),
            (1, 32, 2),
            (1, 16, 4),
            (2, 16, 2),
            (3, 16, 2),
            (4, 16, 2),
            (2, 16, 4),
        )
    return ((1, 16, 1), (2, 16, 1), (4, 16, 1))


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
    scales_late = False  # its tops have margins, which are in true scores

    one_buffer: bool

    @classmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator[Tiling]:
        shape = largest_matrix_shape(caps, "F32")
        if shape is None or shape._replace(sums="F16") not in caps.matrix_shapes:
            return
        if not shape.m <= caps.subgroup_size <= shape.m * shape.n // 4:
            return
        # On a CPU, each unrolled product costs the compiler a tenth of a second.
        v_part = _even_part(problem, 32 if caps.kind == "cpu" else 8 * shape.n, shape.n)
        tiles = CPU_STAGED_TILES if caps.kind == "cpu" else SPLIT_STAGED_TILES if problem.q_terms > 1 else STAGED_TILES
        for subgroups, keys, one_buffer in tiles:
            if keys <= 4 * shape.n:
                yield cls(subgroups * shape.m, keys, v_part, one_buffer)

    def module(self, caps: Caps) -> str:
        """Loops that are unrolled by hand take Mesa half a minute and 4 GB to compile."""
        return self.kernel + ".loops" * (caps.vendor != "NVIDIA")

    def threads(self, caps: Caps) -> int:
        return self.tile_rows // shape_constants(caps, "F32")["SHAPE_M"] * caps.subgroup_size

    def shared_bytes(self, problem: Problem, caps: Caps) -> int:
        query_bytes = 0 if _keeps_queries(problem, caps) else 2 * (problem.q_terms * round_up(problem.d, 16) + 8)
        exchange_bytes = max(2 * self.tile_keys, 4 * shape_constants(caps, "F32")["SHAPE_N"]) + 16
        return self._tile_bytes(problem, caps, self.one_buffer) + self.tile_rows * (query_bytes + exchange_bytes) + 16

    def registers(self, problem: Problem, caps: Caps) -> int:
        query = problem.q_terms * problem.d // 2 * _keeps_queries(problem, caps)
        sums = self.tile_rows * (self.v_part + self.tile_keys + 32 + query) // self.threads(caps)
        least = 255 * has_few_registers(caps)  # Intel's compiler finds more than that live in every tile
        return max(sums + self.fetch_registers(problem, caps) + 30, least)

    def constants(self, problem: Problem, caps: Caps) -> dict[str, int]:
        return {
            "TILE_ROWS": self.tile_rows,
            "TILE_KEYS": self.tile_keys,
            **_split_constants(problem),
            **shape_constants(caps, "F32"),
            "ONE_BUFFER": self.one_buffer,
            "MAY_DIVERGE": caps.kind != "cpu" or self.threads(caps) == caps.subgroup_size,
            "KEEPS_QUERIES": _keeps_queries(problem, caps),
        }


def _keeps_queries(problem: Problem, caps: Caps) -> bool:
    """In registers. That unrolls their products, and for split operands a CPU's compiler would take minutes."""
    return problem.q_terms * problem.d <= 128 and (caps.kind != "cpu" or problem.score_products == 1)


@dataclass(frozen=True)
class Tensor(Tiling):
    kernel = "attention_coopmat2"
    path = "coopmat2"
    caution = 1.4  # the direct kernel was faster on every problem timed, short sequences too
    redoes_rows_apart = True

    invocations: int
    one_buffer: bool

    @classmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator[Tiling]:
        v_part, padded_d = _even_part(problem, 128, 16), round_up(problem.d, 16)
        for rows, keys, invocations, one_buffer in TENSOR_TILES if padded_d <= caps.coopmat2_max_dimension else ():
            if any(
                shape[3:] == ("F16", "F32", invocations)
                and shape.divides(rows, keys, padded_d)
                and shape.divides(rows, v_part, keys)
                and shape.divides(rows, padded_d, keys)  # the queries may start as sums
                for shape in caps.workgroup_shapes
            ):
                yield cls(rows, keys, v_part, invocations, one_buffer)

    def threads(self, caps: Caps) -> int:
        return self.invocations

    def shared_bytes(self, problem: Problem, caps: Caps) -> int:
        tiles = self._tile_bytes(problem, caps, self.one_buffer)
        return caps.coopmat2_reserved_shared_memory + tiles + 24 * self.tile_rows

    def registers(self, problem: Problem, caps: Caps) -> int:
        held = self.tile_rows * (self.v_part + problem.q_terms * problem.d // 2 + self.tile_keys) // self.invocations
        needed = held + self.fetch_registers(problem, caps) + 40
        return min(needed, 255) if self.tile_keys == 16 else needed  # the last resort for wide heads may spill

    def constants(self, problem: Problem, caps: Caps) -> dict[str, int]:
        return {
            "TILE_ROWS": self.tile_rows,
            "TILE_KEYS": self.tile_keys,
            **_split_constants(problem),
            "ONE_BUFFER": self.one_buffer,
        }


@dataclass(frozen=True)
class Plain(Tiling):
    kernel = "attention_plain"
    path = "plain"
    scales_late = False  # it measured slower

    part_rows: int
    row_threads: int
    chunk_d: int
    chunk_keys: int

    @classmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator[Tiling]:
        v_part = _even_part(problem, 128, 8)
        yield cls(4, 64, v_part, 1, 32, 32, 16)
        yield cls(16, 32, v_part, 2, 16, 32, 16)
        if has_few_registers(caps):
            yield cls(32, 32, v_part, 4, 32, 32, 16)
            yield cls(64, 64, v_part, 4, 32, 32, 16)
        elif caps.kind != "cpu":  # there, large unrolled tiles only slow the compiler
            yield cls(64, 64, v_part, 8, 16, 32, 8)
            yield cls(128, 64, v_part, 8, 16, 32, 16)

    def module(self, caps: Caps) -> str:
        """Loops that are unrolled by hand take Intel's compiler seconds, and too many registers."""
        return self.kernel + ".loops" * has_few_registers(caps)

    def threads(self, caps: Caps) -> int:
        return self.tile_rows // self.part_rows * self.row_threads

    def shared_bytes(self, problem: Problem, caps: Caps) -> int:
        scoring = (self.tile_rows + self.tile_keys) * (self.chunk_d + 4)
        weights = self.tile_rows * (self.tile_keys + 4)
        parts_end = max(scoring, weights) + self.tile_rows * self.row_threads
        return 4 * max(parts_end, weights + self.chunk_keys * self.v_part) + 16 * self.tile_rows + 8

    def registers(self, problem: Problem, caps: Caps) -> int:
        held = self.tile_rows * (self.v_part + self.tile_keys) // self.threads(caps) + 2 * self.part_rows
        return held + (95 if has_few_registers(caps) else 60)  # the first is fitted to Intel's compiler

    def waits(self, problem: Problem) -> int:
        return ceil_div(problem.d, self.chunk_d) + self.tile_keys // self.chunk_keys

    def rows_for_each_read(self, caps: Caps) -> int:
        return self.part_rows

    def loads(self, problem: Problem, caps: Caps) -> tuple[int, ...]:
        return (0, 0)

    def constants(self, problem: Problem, caps: Caps) -> dict[str, int]:
        lacks_room = has_few_registers(caps) and (problem.is_paged or "F32" in (problem.k_type, problem.v_type))
        return {
            **({"FETCHES_AHEAD": False} if lacks_room else {}),
            "PART_ROWS": self.part_rows,
            "PART_KEYS": self.tile_keys // self.row_threads,
            "ROW_THREADS": self.row_threads,
            "CHUNK_D": self.chunk_d,
            "CHUNK_KEYS": self.chunk_keys,
            "UNROLLED": 1 if caps.kind == "cpu" or has_few_registers(caps) else self.chunk_d // 4,
        }


TILINGS = (Tensor, Direct, Wide, Staged, Plain)
