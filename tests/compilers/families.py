"""The GPUs that Mesa compiles for here."""

from typing import NamedTuple


class IntelGpu(NamedTuple):
    """What xe_stub.c tells the driver, in its order. The figures are from Intel's data sheets."""

    pci_id: int
    major: int
    minor: int
    cores: int
    eus_per_core: int
    threads_per_eu: int
    memory_gib: int  # 0 for an integrated GPU


class Family(NamedTuple):
    driver: str
    gpu: str  # for RADV, as Mesa's shim names it
    lanes: tuple[int, ...]  # the subgroup sizes to try. The first is the one that vkgemm picks
    lane_order: str = ""  # a key of `lane_orders.HARDWARE`
    intel: IntelGpu | None = None


# Of each driver, the slowest to compile come first.
FAMILIES = {
    "rdna3": Family("radv", "navi31", (32, 64), "rdna3-{lanes}"),
    "rdna4": Family("radv", "gfx1201", (32, 64), "rdna4-{lanes}"),
    "rdna2": Family("radv", "navi21", (32, 64)),
    "gcn4": Family("radv", "polaris10", (64,)),
    "gcn5": Family("radv", "vega20", (64,)),
    "xe2": Family("anv", "Arc B580", (16,), "xe2", IntelGpu(0xE20B, 20, 1, 20, 8, 8, 12)),
    "lunar-lake": Family("anv", "Lunar Lake's Arc 140V", (16,), "xe2", IntelGpu(0x64A0, 20, 4, 8, 8, 8, 0)),
    "alchemist": Family("anv", "Arc A770", (8,), "alchemist", IntelGpu(0x56A0, 12, 55, 32, 16, 8, 16)),
    "meteor-lake": Family("anv", "Meteor Lake's Arc", (16,), "", IntelGpu(0x7D55, 12, 71, 8, 16, 8, 0)),
    "xe-lp": Family("anv", "Tiger Lake's Iris Xe", (16,), "", IntelGpu(0x9A49, 12, 0, 6, 16, 7, 0)),
}
