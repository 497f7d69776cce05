"""A lane order as the direct kernels see it. shaders/lanes/lanes.glsl explains the terms, and takes the constants."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

from vkgemm._core.caps import Caps
from vkgemm._core.lanes import ROW, LaneOrder, Placement

QUAD = 4  # the lanes, or turns of one lane, that share a step of weights
STEP = 128  # elements of k after which the order of x repeats


class Interleaving(NamedTuple):
    """How narrowed rows of x lie in memory, so that each lane finds its elements side by side."""

    rows: int
    row_table: int
    k_table: int
    keeps_pieces: bool  # eight neighbours in a row stay together


class Atom(NamedTuple):
    """In `own` and `other` a row is a row of that operand and a column is k. In `sums` a row is one of `own`."""

    owns_b: bool
    own_height: int
    other_height: int
    depth: int
    own: Placement
    other: Placement
    sums: Placement
    transposes: bool = False  # the driver keeps `own` with lanes and elements exchanged

    @property
    def lanes(self) -> int:
        return 1 << len(self.own.lane_bits)

    @property
    def row_span(self) -> int:
        """The rows of `own` that different lanes hold."""
        return 1 << len(_rows(self.own.lane_bits))

    @property
    def fragment_rows(self) -> int:
        return self.own_height // self.row_span

    @property
    def row_lanes(self) -> int:
        return self.lanes // self.row_span

    @property
    def lane_depth(self) -> int:
        return self.own.length // self.fragment_rows

    @property
    def k_lanes(self) -> int:
        return self.depth // self.lane_depth

    @property
    def unit_products(self) -> int:
        """A unit is the fewest whole pieces of a lane's row that make whole products."""
        return max(8 // self.lane_depth, 1)

    @property
    def unit_pieces(self) -> int:
        return max(self.lane_depth // 8, 1)

    @property
    def other_lanes(self) -> int:
        """Those that hold different elements of `other`."""
        return 1 << len([place for place in self.other.lane_bits if place])

    @property
    def is_mirrored(self) -> bool:
        """Whether a lane holds the same k of one row of `other` as it does of `own`."""
        return self.other == Placement(self.own.lane_bits, _columns(self.own.element_bits))

    @property
    def module_suffix(self) -> str:
        return ".b" * self.owns_b

    def constants(self) -> dict[str, int]:
        rows_first = self.own.lane_bits[0] >= ROW
        return {
            "LANES": self.lanes,
            "OWN_HEIGHT": self.own_height,
            "OTHER_HEIGHT": self.other_height,
            "DEPTH": self.depth,
            "FRAGMENT_ROWS": self.fragment_rows,
            "LANE_DEPTH": self.lane_depth,
            "OTHER_LENGTH": self.other.length,
            "ROWS_FIRST": rows_first,
            "OWN_ROW_STRIDE": _row_stride(self.own),
            "SUM_ROW_STRIDE": _row_stride(self.sums),
            "DEPTH_TABLE": _table(_held_columns(self.own)),
            "OTHER_ROW_TABLE": _table(_held_columns(self.sums)),
            "VALUE_ROW_TABLE": self._value_row_table(),
            "MIRRORED": self.is_mirrored,
            "TRANSPOSES": self.transposes,
        }

    def interleaving(self, share_pieces: int) -> Interleaving:
        """For a kernel whose lanes fetch so many pieces of weights at a time."""
        lanes, elements = range(self.other_lanes), range(self.other.length)
        holders = {self.other.place(lane, element): (lane, element) for lane in lanes for element in elements}
        depths = Placement(_columns(self.own.lane_bits), _columns(self.own.element_bits))
        turn_length = 8 * share_pieces // self.lane_depth * self.other.length

        def position(row: int, at: int) -> int:
            slot, in_piece = divmod(at, 8)
            (step, piece), (turn, k_lane) = divmod(slot // QUAD, share_pieces), divmod(slot % QUAD, self.k_lanes)
            product, in_product = divmod(8 * piece + in_piece, self.lane_depth)
            lane, element = holders[ROW * row + depths.place(k_lane, in_product)]
            lane = row * self.k_lanes + k_lane if self.is_mirrored else lane
            in_lane = (step * QUAD // self.k_lanes + turn) * turn_length + product * self.other.length + element
            return (in_lane // 8 * self.other_lanes + lane) * 8 + in_lane % 8

        of_rows, of_k = (
            _images(lambda row: position(row, 0), self.other_height),
            _images(lambda at: position(0, at), STEP),
        )
        return Interleaving(self.other_height, _table(of_rows), _table(of_k), of_k[:3] == (1, 2, 4))

    def _value_row_table(self) -> int:
        """A lane's scores become its elements of `own` as they come, so each value's row must move to match."""
        later_fragments = _images(lambda fragment: fragment * self.other_height, self.depth // self.other_height)
        keys = (*_columns(self.sums.element_bits), *later_fragments, *_columns(self.sums.lane_bits))
        depth_of_key = dict(zip(keys, _held_columns(self.own), strict=True))
        return _table(depth_of_key[key] for key in sorted(keys))

    def _suits_the_kernels(self) -> bool:
        own, sums, rows = self.own, self.sums, _rows(self.own.lane_bits)
        in_order = tuple(ROW << bit for bit in range(len(rows)))
        return (
            self.row_span >= 8
            and self.fragment_rows <= 2
            and in_order in (own.lane_bits[: len(rows)], own.lane_bits[-len(rows) :])
            and [place // ROW for place in own.lane_bits] == [place // ROW for place in sums.lane_bits]
            and self.k_lanes in (1, self.row_lanes)
            and self.k_lanes <= QUAD
            and 4 <= self.lane_depth <= own.length <= 16
            and own.element_bits[0] == 1
            and all(sums.lane_bits)
            and 2 * self.fragment_rows <= sums.length <= 8
            and self.other_height <= self.depth
            and (self.owns_b or self.depth == 16)
            and self.unit_products * self.other.length in (8, 16)
            and all(self.other.lane_bits[: self.other_lanes.bit_length() - 1])
        )


@cache
def atom_of(order: LaneOrder, half_sums: bool = False) -> Atom | None:
    """None if a lane holds whole rows of neither operand."""
    sums = order.half_sums if half_sums else order.sums
    if sums is None:
        return None
    with_a = Atom(False, order.m, order.n, order.k, order.a, order.b.transposed(), sums)
    with_b = Atom(True, order.n, order.m, order.k, order.b.transposed(), order.a, sums.transposed())
    is_transposed = with_b.own == Placement((1, 2, 4), (16, 32, 64))
    with_b = with_b._replace(own=with_b.own.transposed(), transposes=True) if is_transposed else with_b
    return next((atom for atom in (with_a, with_b) if atom._suits_the_kernels()), None)


def atom_for(caps: Caps, half_sums: bool = False) -> Atom | None:
    atom = caps.lane_orders and atom_of(caps.lane_orders, half_sums)
    return atom if atom and atom.lanes == caps.subgroup_size else None


def _rows(bits: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(place for place in bits if place >= ROW)


def _columns(bits: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(place for place in bits if 0 < place < ROW)


def _held_columns(placement: Placement) -> tuple[int, ...]:
    return _columns(placement.element_bits) + _columns(placement.lane_bits)


def _row_stride(placement: Placement) -> int:
    """The elements from one of a lane's rows to the next."""
    return next((1 << bit for bit, place in enumerate(placement.element_bits) if place >= ROW), placement.length)


def _images(function: Callable[[int], int], size: int) -> tuple[int, ...]:
    """What a function that only moves bits makes of each bit of a number below `size`."""
    return tuple(function(1 << bit) for bit in range(size.bit_length() - 1))


def _table(images: Iterable[int]) -> int:
    """A hex digit for each bit: where it moves to."""
    return sum((image.bit_length() - 1) << 4 * bit for bit, image in enumerate(images))
