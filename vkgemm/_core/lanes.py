"""Which lane of a subgroup holds which element of a cooperative matrix. Vulkan leaves that to the driver."""

from collections.abc import Sequence
from typing import Any, NamedTuple

ROW = 16  # an element's place is ROW * row + column


class Placement(NamedTuple):
    """The place that each bit of a lane's number, and of an element's, adds. Lanes that hold copies add 0."""

    lane_bits: tuple[int, ...]
    element_bits: tuple[int, ...]

    @property
    def length(self) -> int:
        """The elements in each lane."""
        return 1 << len(self.element_bits)

    def place(self, lane: int, element: int) -> int:
        return _added(self.lane_bits, lane) + _added(self.element_bits, element)

    def transposed(self) -> "Placement":
        return Placement(*(tuple(place % ROW * ROW + place // ROW for place in bits) for bits in self))

    @classmethod
    def of(cls, places: Sequence[Sequence[int]], rows: int, columns: int) -> "Placement | None":
        """From each lane's places, if they follow such a rule and cover the matrix."""
        if not places[0]:
            return None
        lanes, elements = range(len(places)), range(len(places[0]))
        found = cls(
            tuple(places[1 << bit][0] for bit in range(len(lanes).bit_length() - 1)),
            tuple(places[0][1 << bit] for bit in range(len(elements).bit_length() - 1)),
        )
        every_bit = [*(1 << bit for bit in range(columns.bit_length() - 1))]
        every_bit += [ROW << bit for bit in range(rows.bit_length() - 1)]
        is_whole = sorted([*filter(None, found.lane_bits), *found.element_bits]) == every_bit
        follows = all(list(places[lane]) == [found.place(lane, element) for element in elements] for lane in lanes)
        return found if is_whole and follows else None


class LaneOrder(NamedTuple):
    """Of the product of A `[m, k]` and B `[k, n]`, in float16."""

    m: int
    n: int
    k: int
    a: Placement
    b: Placement
    sums: Placement
    half_sums: Placement | None  # None if float16 sums are absent, or follow no rule

    @classmethod
    def from_json(cls, record: Sequence[Any]) -> "LaneOrder":
        if len(record) == 4:
            return _from_element_orders(*record)
        a, b, sums, half_sums = (each and Placement(*map(tuple, each)) for each in record[3:])
        return cls(record[0], record[1], record[2], a, b, sums, half_sums)


def _from_element_orders(*orders: int) -> LaneOrder:
    """From the form that release c1d8aec stored: NVIDIA's lanes, and a hex digit for each element's position."""
    across, down = (2, 4, 16, 32, 64), (32, 64, 1, 2, 4)
    listed = ((0, 1, 8, 9, 128, 129, 136, 137), (0, 16, 128, 144), (0, 1, 128, 129), (0, 1, 128, 129))
    placements = []
    for lane_bits, places, order in zip((across, down, across, across), listed, orders, strict=True):
        place_of = {order >> 4 * i & 15: place for i, place in enumerate(places)}
        placements.append(
            Placement(lane_bits, tuple(place_of[1 << bit] for bit in range(len(places).bit_length() - 1)))
        )
    return LaneOrder(16, 8, 16, *placements)


def _added(bits: tuple[int, ...], number: int) -> int:
    return sum(place for bit, place in enumerate(bits) if number >> bit & 1)
