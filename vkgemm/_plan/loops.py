"""Refuses work that a driver would cut short. Products and attention split their sums instead, by `longest_sum`."""

from vkgemm._core.caps import Caps
from vkgemm._core.errors import UnsupportedError
from vkgemm._core.quirks import quirk_against
from vkgemm._plan.plan import Builder

MOST_TURNS = 64_000  # of lavapipe's 65,535; the rest is for a kernel's short loops


def fits_turns(caps: Caps, turns: int) -> bool:
    return turns <= MOST_TURNS or not quirk_against("long_loops", caps)


def check_turns(builder: Builder, turns: int, cause: str) -> None:
    """`turns` is the most that one invocation makes, in all its loops together."""
    if turns > MOST_TURNS and (fault := quirk_against("long_loops", builder.caps)):
        raise UnsupportedError(
            f"{builder.operation}: {cause} would take {turns:,} turns of a loop, and {fault}; "
            "split the arrays, or use a GPU"
        )
