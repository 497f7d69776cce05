"""The workgroups of the kernels that go token by token (shaders/recurrent/scan.glsl), and their dispatches."""

from collections.abc import Mapping
from dataclasses import dataclass

from vkgemm._core.caps import Caps
from vkgemm._plan.loops import fits_turns
from vkgemm._plan.plan import LAUNCH_US, Builder, ceil_div, next_power_of_two, round_up
from vkgemm._plan.rates import has_few_registers, lanes_for, rates_of
from vkgemm._plan.recurrent.sequences import Bounds

LONGEST_LINE = 512
THREADS = 128
MOST_HELD = 32  # elements of the state, in one invocation; 16 are slower on an H100
REGISTERS = 128  # that Intel's compiler needs, with half as many held
TILES = (8, 4, 2, 1)
LONGEST_SCAN = 4096  # tokens of one dispatch, whose workgroups cannot be cut short for the watchdog
INSTRUCTIONS = 14  # the time for each element of the state and each token, measured on an H100


@dataclass(frozen=True)
class Scan:
    """A workgroup has `columns` lines of a state, each of `length` elements in so many `slices`."""

    length: int
    slices: int
    tile: int

    @property
    def columns(self) -> int:
        return THREADS // self.slices

    @property
    def shared_bytes(self) -> int:
        """The most of either forward kernel."""
        for_each_token = 2 * round_up(self.length, 4 * self.slices) + self.columns + THREADS + 2
        return 4 * (self.tile * for_each_token + max(4 * THREADS, 2 * self.tile * self.columns))

    @property
    def turns(self) -> int:
        """For each token, if the driver unrolls no loop."""
        return 8 * ceil_div(self.length, 4 * self.slices) + 2 * self.slices + THREADS // self.tile**2 + 16

    def estimate_us(self, caps: Caps, groups: int, batch: int, sequences: int, tokens: int) -> float:
        """`groups` are those of one sequence."""
        rates, elements = rates_of(caps), self.columns * self.length
        token_us = ceil_div(groups * batch, rates.units) * elements * INSTRUCTIONS / rates.instructions
        return LAUNCH_US + 8 * sequences * groups * elements / rates.memory_bytes + tokens * token_us

    def dispatch(
        self,
        builder: Builder,
        module: str,
        groups: int,
        bounds: Bounds,
        constants: Mapping[str, int],
        arguments: Mapping[str, object],
    ) -> None:
        """One, unless there are thousands of tokens."""
        own = {"DK": self.length, "SLICES": self.slices, "COLUMNS": self.columns, "TILE": self.tile}
        if has_few_registers(builder.caps):
            own["FETCHES_AHEAD"] = False
        constants, step = {**constants, **bounds.constants, **own}, LONGEST_SCAN
        while not fits_turns(builder.caps, step * self.turns):
            step //= 2
        lanes = lanes_for(builder.caps, REGISTERS, THREADS)
        for part in bounds.parts(step):
            estimate = self.estimate_us(
                builder.caps, groups, bounds.batch, bounds.sequences, part["last"] - part["first"]
            )
            given = {**arguments, **bounds.arguments, **part}
            builder.dispatch(module, THREADS, groups * bounds.sequences, constants, given, estimate, lanes=lanes)


def scan_for(caps: Caps, length: int) -> Scan | None:
    """None if none fits the device's shared memory."""
    # An invocation holds its slice three times over: of the state, of a key and of a query.
    held = MOST_HELD // 2 if has_few_registers(caps) else MOST_HELD
    scans = (Scan(length, max(next_power_of_two(ceil_div(length, held)), 4), tile) for tile in TILES)
    return next((scan for scan in scans if scan.shared_bytes <= caps.max_shared_memory), None)
