"""Attention on matrices that each lane builds in its own registers."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from vkgemm._core.caps import Caps
from vkgemm._plan.atom import Atom, atom_for
from vkgemm._plan.attention.problem import Problem
from vkgemm._plan.attention.tiling import Tiling, amd_registers, even_part, load_length, split_constants
from vkgemm._plan.plan import round_up
from vkgemm._plan.rates import has_few_registers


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
        for v_part in {even_part(problem, width, atom.other_height) for width in widths}:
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
            **split_constants(problem),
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
            v_part = round_up(problem.dv, parts * max(atom.other_height, load_length(problem.v_type)))
            if steps % parts or steps > 16 * parts or v_part > 32 * parts * atom.other_height:
                continue
            for subgroups, keys, lane_rows in _wide_tiles(atom, caps):
                yield cls(subgroups * lane_rows * atom.row_span, keys, v_part, lane_rows, 1, True, parts)

    @classmethod
    def _in_small_parts(cls, problem: Problem, atom: Atom) -> Iterator[Tiling]:
        """Where registers are few, even a head of 64 is wide. A part takes one or two steps along it."""
        steps = round_up(problem.d, 16) // atom.depth
        for parts in (steps // each for each in (1, 2) if steps % each == 0 and steps > each):
            multiple = math.lcm(parts * atom.other_height, load_length(problem.v_type))
            for v_part in sorted({even_part(problem, parts * columns, multiple) for columns in (16, 32)}):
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
