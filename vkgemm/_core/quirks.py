"""Where drivers advertise more than they deliver. Each row gives the reason that `explain` and `info` show."""

import re
from collections.abc import Callable
from typing import NamedTuple

from vkgemm._core.caps import Caps


class Quirk(NamedTuple):
    feature: str
    applies: Callable[[Caps], bool]
    reason: str


QUIRKS = (
    Quirk(
        "coopmat",
        lambda caps: caps.driver_id in ("amd_proprietary", "amd_open_source") and not caps.fast_mixed_dot,
        "AMD's own driver advertises matrices on GPUs before RDNA3, which have no matrix units",
    ),
    Quirk(
        "subgroup_ops",
        lambda caps: caps.driver_id == "moltenvk" and caps.vendor == "AMD",
        "subgroup arithmetic gives wrong results under MoltenVK on AMD GPUs",
    ),
    Quirk(
        "subgroup_ops",
        lambda caps: caps.driver_id == "llvmpipe" and caps.subgroup_size > 16,
        "lavapipe advertises subgroups of over 16 lanes, but runs them wrongly",
    ),
    Quirk(
        "coopmat",
        lambda caps: caps.driver_id == "llvmpipe" and caps.subgroup_size != 8,
        "lavapipe's matrices work at 8 lanes only",
    ),
    Quirk(
        "long_loops",
        lambda caps: caps.driver_id == "llvmpipe",
        "some versions of lavapipe silently end a kernel's loops after 65,535 turns",
    ),
    Quirk(
        "workgroup_exchange",
        lambda caps: caps.driver_id == "moltenvk",  # a record does not say which Metal is behind it
        "before Metal 3.2, nothing orders one workgroup's use of memory against another's in the same dispatch",
    ),
    Quirk(
        "fast_coopmat",
        lambda caps: caps.vendor == "Intel" and 8 in caps.subgroup_sizes,  # Xe2's least is 16
        "on Intel GPUs before Xe2, matrices are reported to be slower than plain arithmetic",
    ),
)


def quirk_against(feature: str, caps: Caps) -> str | None:
    return next((quirk.reason for quirk in QUIRKS if quirk.feature == feature and quirk.applies(caps)), None)


def longest_sum(caps: Caps) -> int:
    """The most terms that one workgroup may sum, within the turns that the `long_loops` quirk allows."""
    return 16384 if quirk_against("long_loops", caps) else 1 << 31


def packs_to_even(caps: Caps) -> bool:
    """Whether `packHalf2x16` rounds as IEEE 754 does. Vulkan does not promise it, so only a tested driver counts."""
    return caps.driver_id == "nvidia" and ("DenormPreserve", 16) in caps.float_controls


def driver_problem(caps: Caps) -> str | None:
    """Why a driver that has every feature cannot be used all the same."""
    version = re.search(r"(\d+)\.(\d+)\.\d+", caps.driver)
    if caps.driver_id == "moltenvk" and version and tuple(map(int, version.groups())) < (1, 4):
        return f"MoltenVK {version[0]} cannot compile the kernels; update it to 1.4.0 or later"
    return None
