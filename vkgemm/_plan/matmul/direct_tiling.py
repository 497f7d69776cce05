"""The product kernel that decodes weights straight into matrix registers, for any lane order."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from vkgemm._core.caps import Caps
from vkgemm._core.dtypes import SHADER_TYPES
from vkgemm._plan.atom import Atom, atom_for
from vkgemm._plan.matmul.intel_tiles import intel_tiles
from vkgemm._plan.matmul.narrowing import Narrowed, Order
from vkgemm._plan.matmul.problem import Problem
from vkgemm._plan.matmul.prologue import Kind
from vkgemm._plan.matmul.tiling import Tiling, Work
from vkgemm._plan.plan import ceil_div, next_power_of_two
from vkgemm._plan.rates import rates_of

# A subgroup's fragments of x and of w, the subgroups side by side along n, slices, and x_ahead.
TILES = (
    *((1, 1, 1, slices, 4) for slices in (4, 8, 16)),
    (2, 1, 1, 8, 8),
    (2, 2, 1, 4, 8),
    (2, 2, 1, 16, 0),
    (4, 2, 1, 4, 8),
    (4, 2, 1, 16, 0),
    (4, 2, 2, 4, 0),
    (4, 2, 4, 1, 8),
    *((8, 2, 8 // slices, slices, 8) for slices in (2, 4, 8)),
    (8, 2, 4, 1, 8),
)
DENSE_TILES = (*TILES, (8, 2, 8, 1, 8))
EXPERT_TILES = (*TILES, (1, 2, 1, 2, 4))  # an expert's k is short, so fewer slices save much of their summing
CPU_TILES = ((1, 1, 1, 2, 0), (2, 2, 2, 1, 2))  # there, each unrolled product costs the compiler a tenth of a second
# Fragments of w, slices, the fewest elements of x that pay for the workgroup's start, and the longest k that it
# streams well.
OWN_ROWS_TILES = (
    (1, 8, 0, math.inf),
    (1, 16, 0, math.inf),
    (2, 8, 12288, math.inf),
    (2, 16, 12288, math.inf),
    (3, 8, 12288, math.inf),
    (3, 10, 12288, math.inf),
    (4, 4, 0, math.inf),
    (8, 2, 0, 2048),
)
# With a prologue, more threads for the same tile leave each less of it: the fragments of w, and the slices.
PROLOGUE_TILES, LEAST_PROLOGUE_X = ((2, 16), (4, 8)), 4096
PROLOGUE_PIECE_US, APART_US = 1.0, 2.0
# Weighed rows may fill a unit's shared memory. Its one workgroup must then be wider, with a fragment for each subgroup.
WEIGHED_SLICES = (8, 12, 16)
RESIDENT_FRAGMENTS, RESIDENT_SUBGROUPS = range(5, 10), 18  # of `Resident`; with more, two would not share a unit
MOST_OWN_PIECES = 8  # that one invocation holds while it narrows x
MOST_SUMS = 64  # in a lane; more spill registers


@dataclass(frozen=True)
class Direct(Tiling):
    kernel = "matmul_direct"
    path = "coopmat"

    part_m: int
    part_n: int
    slices: int
    x_ahead: int = 0
    share_pieces: int = 4
    own_rows: int = 0  # rows of x that the kernel narrows by itself

    @classmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator[Tiling]:
        atom = atom_for(caps, problem.half_sums)
        if atom is None:
            return
        if atom.is_mirrored and problem.m <= 64 and not problem.gathered:
            yield from cls._with_own_rows(problem, caps, atom)
        if problem.weighed:
            return
        if caps.vendor == "Intel":
            yield from (cls(*tile) for tile in intel_tiles(cls.kernel))
            return
        tiles = DENSE_TILES if problem.dense else EXPERT_TILES if problem.gathered else TILES
        for fragments_m, fragments_n, side_by_side, slices, x_ahead in CPU_TILES if caps.kind == "cpu" else tiles:
            sums = fragments_m * fragments_n * atom.sums.length
            # Dense weights take four registers a piece, so large parts hold fewer pieces at a time.
            pieces = 2 if problem.dense and sums > 16 else 4
            x_ahead = min(x_ahead // atom.unit_pieces, fragments_m * pieces // atom.unit_pieces)
            part_m, part_n = fragments_m * atom.other_height, fragments_n * atom.own_height
            if sums <= MOST_SUMS:
                yield cls(part_m, side_by_side * part_n, part_m, part_n, slices, x_ahead, pieces)
            elif caps.vendor == "AMD" and side_by_side >= 4:  # with no x fetched ahead, RADV finds room for twice that
                yield cls(part_m, side_by_side * part_n, part_m, part_n, slices, 0, pieces)

    @classmethod
    def _with_own_rows(cls, problem: Problem, caps: Caps, atom: Atom) -> Iterator[Tiling]:
        own_rows, height = min(next_power_of_two(problem.m), 8), atom.other_height
        for fragments, slices, least_x, most_k in OWN_ROWS_TILES if problem.m <= 8 or height == 8 else ():
            part_n, tile_n = math.gcd(fragments, 2) * atom.own_height, fragments * atom.own_height
            is_even = tile_n // part_n * slices % own_rows == 0  # whole subgroups narrow each row
            if problem.weighed:  # and then multiply it
                is_even = problem.m <= own_rows and slices % own_rows == 0
            is_wanted = least_x <= problem.k * own_rows and problem.k <= most_k and is_even
            if is_wanted and _suits_units(fragments, problem.batches * problem.n / atom.own_height, caps):
                yield cls(height, tile_n, height, part_n, slices, 0, own_rows=own_rows)
        for fragments, slices in PROLOGUE_TILES if problem.prologue and problem.m <= 8 else ():
            groups = problem.batches * ceil_div(problem.n, fragments * atom.own_height)
            is_one_wave = groups <= rates_of(caps).units and _suits_units(fragments, 2 * groups * fragments, caps)
            if own_rows * problem.k > LEAST_PROLOGUE_X and is_one_wave:
                yield cls(height, fragments * atom.own_height, height, atom.own_height, slices, 0, own_rows=own_rows)
        for slices in WEIGHED_SLICES if problem.weighed and problem.m <= own_rows else ():
            if slices % own_rows == 0:
                yield cls(height, 2 * atom.own_height, height, atom.own_height, slices, 0, own_rows=own_rows)

    @property
    def narrows_own_rows(self) -> bool:
        return self.own_rows > 0

    @property
    def is_narrowed(self) -> bool:
        return not self.own_rows

    def longest_split(self, caps: Caps) -> int:
        own_most = self.own_rows and 8 * MOST_OWN_PIECES * self.threads(caps) // self.own_rows
        return own_most or super().longest_split(caps)

    def work(self, problem: Problem, caps: Caps) -> Work:
        atom = _atom(caps)
        lane_rows, copies = self.part_n // atom.row_span, atom.row_lanes // atom.k_lanes
        sums = self.part_m * self.part_n // atom.lanes
        own_pieces = min(ceil_div(self.own_rows * problem.k, 8 * self.threads(caps)), MOST_OWN_PIECES)
        return Work(
            decodes=copies * self.tile_n * self.tile_m // self.part_m,
            operand_reads=self.tile_m * self.tile_n // self.part_n,
            round_length=8 * atom.k_lanes * self.share_pieces * self.slices,
            registers=40 + (1 if caps.vendor == "AMD" else 3) * sums + 4 * lane_rows + 8 * own_pieces,
            finished_sums=(self.own_rows or self.tile_m) * self.tile_n * self.slices,
            prologue_us=self._prologue_us(problem, own_pieces) if problem.prologue and self.own_rows else 0,
        )

    def _prologue_us(self, problem: Problem, own_pieces: int) -> float:
        """As timed in models' layers, where the code is cold, and where one more pipeline can cost an H100 7 µs.

        The products after a norm all have one k, so with eight slices they share a pipeline, and a unit's room.
        """
        stands_apart = problem.prologue == Kind.RMS_NORM and problem.m == 1 and problem.k <= 4096 and self.slices > 8
        return PROLOGUE_PIECE_US * max(own_pieces - 2, 0) + APART_US * stands_apart

    def threads(self, caps: Caps) -> int:
        return caps.subgroup_size * self.slices * (self.tile_m // self.part_m) * (self.tile_n // self.part_n)

    def shared_bytes(self, problem: Problem, caps: Caps, split_length: int) -> int:
        threads = self.threads(caps)
        subgroups, rows = threads // caps.subgroup_size, self.own_rows or _atom(caps).other_height
        rows = 1 if problem.weighed else rows
        sums = subgroups * rows * (self.part_n + 4) * 4
        return sums + 2 * self.own_rows * split_length + 16 + threads + 16 * subgroups + self._shift_bytes

    def constants(self, problem: Problem, caps: Caps, split_length: int) -> dict[str, int]:
        atom = _atom(caps, problem.half_sums)
        constants = atom.constants() | {
            "FRAGMENTS_N": self.part_n // atom.own_height,
            "FRAGMENTS_M": self.part_m // atom.other_height,
            "SUBGROUPS_N": self.tile_n // self.part_n,
            "SUBGROUPS_M": self.tile_m // self.part_m,
            "X_AHEAD": self.x_ahead,
        }
        if problem.dense:
            constants["SHARE_PIECES"] = self.share_pieces
        if not problem.quantized:
            constants["PAIRED"] = problem.w_type != "F32"  # whose one piece is two loads already
        if self.own_rows:
            steps = ceil_div(split_length, 32 * self.share_pieces)
            constants |= {"OWN_ROWS": self.own_rows, "OWN_STEPS": steps, "X_TYPE": SHADER_TYPES[problem.x_type]}
        return constants

    def as_priced(self, problem: Problem) -> tuple[Problem, Tiling]:
        """Weighed rows cost what one row does that is as long as all of them."""
        if not problem.weighed:
            return problem, self
        return problem._replace(m=1, k=problem.k * self.own_rows, weighed=False), replace(self, own_rows=1)

    def module_suffix(self, problem: Problem, caps: Caps) -> str:
        return _atom(caps).module_suffix

    def narrowed(self, problem: Problem, caps: Caps) -> Narrowed | None:
        order = Order.LANES_OF_1 if problem.w_type == "F32" else Order.LANES_OF_2 if problem.dense else Order.LANES_OF_4
        return Narrowed(order, _atom(caps).interleaving(self.share_pieces)) if self.is_narrowed else None


@dataclass(frozen=True)
class Resident(Direct):
    """For one row and many columns: two workgroups on each unit do all of it, in equal shares."""

    caution = 0.9  # no second wave starts late, or repeats the prologue, which the model counts too low

    @classmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator[Tiling]:
        atom = atom_for(caps, problem.half_sums)
        is_light = problem.quantized and problem.bytes_per_weight < 0.6  # on registers
        if not (atom and atom.is_mirrored and caps.vendor == "NVIDIA" and is_light and problem.m == 1):
            return
        groups = 2 * rates_of(caps).units // problem.batches  # for each batch
        fragments = groups and ceil_div(ceil_div(problem.n, atom.own_height), groups)
        if fragments in RESIDENT_FRAGMENTS and not (problem.gathered or problem.weighed):
            height, slices = atom.other_height, RESIDENT_SUBGROUPS // fragments
            yield cls(height, fragments * atom.own_height, height, atom.own_height, slices, 0, own_rows=1)


def _suits_units(fragments: int, all_fragments: float, caps: Caps) -> bool:
    """Wide tiles save reads of x, but not enough to make up for an idle unit. Three are for saving a second wave."""
    for_each_unit = all_fragments / rates_of(caps).units
    return 2 < for_each_unit <= 3 if fragments == 3 else fragments <= 2 or fragments <= for_each_unit


def _atom(caps: Caps, half_sums: bool = False) -> Atom:
    atom = atom_for(caps, half_sums)
    assert atom is not None
    return atom
