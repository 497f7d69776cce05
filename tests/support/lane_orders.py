"""Each GPU's lane order as its maker's or Mesa's source has it: the (row, column) of element e of lane l."""

from typing import NamedTuple

import pytest

from vkgemm._core.lanes import LaneOrder, Placement


class Hardware(NamedTuple):
    lanes: int
    shape: tuple[int, int, int]
    places: dict  # for A, B and the sums: each lane's list of 16 * row + column

    def order(self):
        m, n, k = self.shape
        sizes = ((m, k), (k, n), (m, n))
        a, b, sums = (Placement.of(places, *size) for places, size in zip(self.places.values(), sizes, strict=True))
        return LaneOrder(m, n, k, a, b, sums, sums)


def hardware(lanes, shape, lengths, *rules):
    tables = [
        [[16 * rule(lane, e)[0] + rule(lane, e)[1] for e in range(length)] for lane in range(lanes)]
        for length, rule in zip(lengths, rules, strict=True)
    ]
    return Hardware(lanes, shape, dict(zip(("A", "B", "SUMS"), tables, strict=True)))


def nvidia():
    return hardware(
        32,
        (16, 8, 16),
        (8, 4, 4),
        lambda lane, e: (lane // 4 + e // 4 * 8, lane % 4 * 2 + e % 2 + e // 2 % 2 * 8),
        lambda lane, e: (lane % 4 * 2 + e % 2 + e // 2 * 8, lane // 4),
        lambda lane, e: (lane // 4 + e // 2 * 8, lane % 4 * 2 + e % 2),
    )


def rdna3(lanes):
    return hardware(
        lanes,
        (16, 16, 16),
        (16, 16, 256 // lanes),
        lambda lane, e: (lane % 16, e),
        lambda lane, e: (e, lane % 16),
        lambda lane, e: (lane // 16 + e * lanes // 16, lane % 16),
    )


def rdna4(lanes):
    def down(lane, e):
        return (0, 8, 4, 12)[lane // 16] + e, lane % 16

    return hardware(lanes, (16, 16, 16), (256 // lanes,) * 3, lambda lane, e: down(lane, e)[::-1], down, down)


def intel(lanes):
    """Xe2 has 16 lanes and columns, and Alchemist 8."""

    def packed_along_rows(columns, packing):
        def rule(lane, e):
            row, word = divmod(e // packing * lanes + lane, columns // packing)
            return row, word * packing + e % packing

        return rule

    def packed_down_columns(lane, e):
        pair, column = divmod(e // 2 * lanes + lane, lanes)
        return 2 * pair + e % 2, column

    rules = (packed_along_rows(16, 2), packed_down_columns, packed_along_rows(lanes, 1))
    return hardware(lanes, (8, lanes, 16), (128 // lanes, 16, 8), *rules)


HARDWARE = {
    "nvidia": nvidia(),
    "rdna3-32": rdna3(32),
    "rdna3-64": rdna3(64),
    "rdna4-32": rdna4(32),
    "rdna4-64": rdna4(64),
    "xe2": intel(16),
    "alchemist": intel(8),
}


def tiered(name, *others):
    """Intel's orders run nowhere else, so CI takes those. AMD's have an emulator, and NVIDIA's the H100."""
    return pytest.param(name, *others, marks=pytest.mark.thorough if name in ("xe2", "alchemist") else pytest.mark.rare)
