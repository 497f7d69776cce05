"""Rough speeds of a device, for the cost models. Only their ratios decide anything."""

from functools import cache
from typing import NamedTuple, cast

from vkgemm._core.caps import Caps


class Rates(NamedTuple):
    """Amounts are for each microsecond."""

    units: int  # cores that each run whole workgroups
    memory_bytes: float
    cache_bytes: float  # from the last-level cache
    instructions: float  # scalar ones, on one unit
    matrix_products: float  # multiply-adds in the matrix hardware, on one unit
    registers: int  # 32-bit ones, on one unit
    shared_bytes: int  # on one unit; NVIDIA's Vulkan driver gives an H100's no more than one workgroup's limit
    launch_us: float = 2.1  # of a dispatch that waits for the last
    schedulers: int = 4  # on one unit; each needs subgroups of its own to switch between
    misses: float = 1  # in a unit's own cache, for each of the H100's. That is eight times as large as AMD's


# Vulkan reports neither bandwidth nor clocks. The NVIDIA row is an H100's, measured; the others are from
# data sheets of mid-range parts, and scale with the number of units.
_FOR_EACH_UNIT = {
    "NVIDIA": Rates(1, 23.5e3, 42e3, 225e3, 2400e3, 65536, 48 << 10),
    "AMD": Rates(1, 10e3, 40e3, 150e3, 600e3, 49152, 64 << 10, schedulers=2, misses=3),
    "Intel": Rates(1, 20e3, 60e3, 300e3, 2400e3, 65536, 128 << 10),
}
_CPU = Rates(4, 10e3, 40e3, 2e3, 1e3, 16384, 32 << 10, launch_us=100)
_ASSUMED_UNITS = {"discrete": 24, "integrated": 8}


def rates_of(caps: Caps) -> Rates:
    if caps.kind == "cpu":
        return _CPU
    # RDNA4's matrices are twice as fast as RDNA3's, whose lanes each hold a whole row of an operand.
    is_rdna4 = caps.vendor == "AMD" and caps.lane_orders is not None and caps.lane_orders.a.length < 16
    return _rates_of_gpu(caps.vendor, caps.compute_units or _ASSUMED_UNITS.get(caps.kind, 16), 1 + is_rdna4)


@cache
def _rates_of_gpu(vendor: str, units: int, matrix_speed: int) -> Rates:
    unit = _FOR_EACH_UNIT.get(vendor, _FOR_EACH_UNIT["AMD"])
    unit = unit._replace(matrix_products=unit.matrix_products * matrix_speed)
    return unit._replace(units=units, memory_bytes=unit.memory_bytes * units, cache_bytes=unit.cache_bytes * units)


def resident_groups(rates: Rates, threads: int, registers: int, shared_bytes: int) -> int:
    """How many workgroups one unit runs at a time."""
    by_registers = rates.registers // (threads * min(registers, 255))
    return max(1, min(by_registers, rates.shared_bytes // max(shared_bytes, 1), 2048 // threads))


def slowest(*times: float) -> float:
    """A little more than the longest, because hardware overlaps its work only in part."""
    return cast(float, sum([time**3 for time in times]) ** (1 / 3))


def lane_registers(caps: Caps, lanes: int) -> int:
    """How many 32-bit values an invocation holds before it spills. Intel's 128 registers are shared by the lanes."""
    return 128 * min(caps.subgroup_sizes) // lanes if caps.vendor == "Intel" and caps.subgroup_sizes else 255


def has_few_registers(caps: Caps) -> bool:
    return lane_registers(caps, caps.subgroup_size) <= 128


def lanes_for(caps: Caps, registers: int, threads: int) -> int:
    """For a kernel that no subgroup size can affect: the widest that leaves it these registers, up to the device's."""
    sizes = [size for size in caps.subgroup_sizes if threads <= size * caps.max_workgroup_subgroups]
    sizes = [size for size in sizes if size <= caps.subgroup_size] or [caps.subgroup_size]
    return max(sizes, key=lambda size: (min(lane_registers(caps, size), registers), size))


def spill_slowdown(caps: Caps, registers: int, lanes: int, least: float) -> float:
    """A guess, of `least` or more for a tile that spills. It keeps the planner off such tiles, which can still run."""
    excess = min(registers, 255) / lane_registers(caps, lanes)
    return least * excess**2 if excess > 1 else 1
