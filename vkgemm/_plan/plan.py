"""A plan is a list of dispatches over numbered slots: the call's inputs, then its outputs, then scratch."""

import struct
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vkgemm._core.caps import Caps
from vkgemm._core.errors import UnsupportedError
from vkgemm._plan.layout import Layout, Shape, contiguous
from vkgemm._plan.selection import ANY_SIZE, Choice, Family, Problem, restriction, select

LAUNCH_US = 2.1
INDEXED_BYTES = 1 << 31  # how far a shader may index from one address; past that it adds 64-bit offsets
LONGEST_DISPATCH_US = 100_000.0  # a twentieth of Windows' watchdog, because estimates can be far out
TRUSTED_US = 5_000.0  # a longer estimate is corrected by the kernel's measured rate
TRAILING_ZEROS = "zeros"  # a key of a dispatch's table: so many bytes of zeros follow its fields
WRITTEN = "written"  # a dispatch's argument `table`, if it changes its table for a while, as with counters


class Pointer(NamedTuple):
    slot: int
    offset: int = 0
    written: bool = False


class Operand(NamedTuple):
    slot: int
    layout: Layout
    offset: int = 0  # bytes from the slot's address

    @property
    def strides(self) -> tuple[int, ...]:
        """For a kernel. That of a lone element is 0, since it may be negative or too large."""
        return tuple(step if size > 1 else 0 for size, step in zip(self.layout.shape, self.layout.strides, strict=True))

    def read(self, offset: int = 0) -> Pointer:
        return Pointer(self.slot, self.offset + offset)

    def write(self) -> Pointer:
        return Pointer(self.slot, self.offset, written=True)

    def viewed(self, layout: Layout) -> "Operand":
        return Operand(self.slot, layout, self.offset)

    def reshaped(self, shape: Shape) -> "Operand":
        """For a shape that needs no copy."""
        layout = self.layout.reshaped(shape)
        assert layout
        return self.viewed(layout)

    def indexed(self, key: Any) -> "Operand":
        layout, distance = self.layout.indexed(key)
        return Operand(self.slot, layout, self.offset + distance)


class Dispatch(NamedTuple):
    module: str
    threads: int
    grid: tuple[int, int, int]
    constants: Mapping[str, int]  # specialization constants and push constants, by their names in the shader
    arguments: Mapping[str, Any]
    estimate_us: float
    table: Mapping[str, Any] | bytes | None = None  # further arguments, which the shader reads from memory
    part_height: int = 0  # a long dispatch is submitted this much of the grid's second axis at a time
    lanes: int = 0  # of each subgroup, if not the device's usual number


class Derivation(NamedTuple):
    """Scratch that depends on one input alone, and so is kept until that input is written."""

    source: int
    target: int
    recipe: Hashable  # equal for calls that derive the same thing
    dispatch: Dispatch


@dataclass
class Plan:
    """How one call would run. `path` names the choice, and `str()` explains it."""

    _operation: str
    _caps: Caps
    _slots: int
    path: str = "plain"
    kernel: str = ""
    _outputs: list[Layout] = field(default_factory=list)
    _scratch_bytes: list[int] = field(default_factory=list)
    _dispatches: list[Dispatch] = field(default_factory=list)
    _derivation: Derivation | None = None
    _choice: Choice | None = None

    @property
    def _every_dispatch(self) -> list[Dispatch]:
        return self._dispatches + ([self._derivation.dispatch] if self._derivation else [])

    def __str__(self) -> str:
        lines = [f"{self._operation} on {self._caps.name}: {self.path}" + (f" ({self.kernel})" if self.kernel else "")]
        for dispatch in self._dispatches:
            groups = dispatch.grid[0] * dispatch.grid[1] * dispatch.grid[2]
            lines.append(f"  runs {dispatch.module}: {groups} workgroups of {dispatch.threads}")
        if self._choice:
            lines += [f"  not {path}: {verdict}" for path, verdict in self._choice.verdicts.items()]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"Plan({self._operation}, path={self.path!r}, kernel={self.kernel!r})"


class Builder:
    """Collects one call's dispatches. Declare the outputs before any scratch."""

    def __init__(self, operation: str, caps: Caps, inputs: int) -> None:
        self.caps, self.operation, self._inputs = caps, operation, inputs
        self.plan = Plan(operation, caps, inputs)
        self.for_any_size = restriction.get() == ANY_SIZE

    def output(self, layout: Layout) -> Operand:
        self.plan._outputs.append(layout)
        return self._next_slot(layout)

    def scratch(self, type: str, shape: Shape) -> Operand:
        layout = contiguous(type, shape)
        self.plan._scratch_bytes.append(layout.nbytes)
        return self._next_slot(layout)

    def choose(self, family: Family, problem: Problem, path: str | None) -> Any:
        choice = self.plan._choice = select(self.operation, family, problem, self.caps, path)
        self.plan.path, self.plan.kernel = choice.candidate.path, str(choice.candidate) + ", tuned" * choice.tuned
        return choice.candidate

    def dispatch(
        self,
        module: str,
        threads: int,
        groups: int | tuple[int, int, int],
        constants: Mapping[str, int],
        arguments: Mapping[str, Any],
        estimate_us: float = LAUNCH_US,
        table: Mapping[str, Any] | bytes | None = None,
        lanes: int = 0,
    ) -> None:
        """Three counts of workgroups are the grid itself, for a short dispatch that is within the device's limits."""
        if isinstance(groups, tuple):
            dispatch = Dispatch(module, threads, groups, constants, arguments, estimate_us, table, 0, lanes)
            self.plan._dispatches.append(dispatch)
            return
        if groups * threads >= 1 << 32:
            raise UnsupportedError(f"{self.operation}: the arrays are too large for one call; split them by rows")
        if is_long(estimate_us, self.caps):
            estimate_us *= dict(self.caps.slowness).get(module.partition(".")[0], 1)
        if groups:
            grid, part_height = self._parted_grid(groups, estimate_us) or (self._grid(groups), 0)
            dispatch = Dispatch(module, threads, grid, constants, arguments, estimate_us, table, part_height, lanes)
            self.plan._dispatches.append(dispatch)

    def keep_last_result(self, source: Operand, target: Operand, recipe: Hashable) -> None:
        """The last dispatch computes `target` from `source` alone, and need not run again until that changes."""
        if source.slot < self._inputs and self.plan._derivation is None:
            self.plan._derivation = Derivation(source.slot, target.slot, recipe, self.plan._dispatches.pop())

    def _next_slot(self, layout: Layout) -> Operand:
        self.plan._slots += 1
        return Operand(self.plan._slots - 1, layout)

    def _parted_grid(self, groups: int, estimate_us: float) -> tuple[tuple[int, int, int], int] | None:
        if estimate_us <= LONGEST_DISPATCH_US or self.caps.kind == "cpu":
            return None
        limit = self.caps.max_workgroup_count
        in_a_part = max(int(groups * LONGEST_DISPATCH_US / estimate_us), 1)
        height = min(ceil_div(groups, min(in_a_part, limit)), limit)
        width = ceil_div(groups, height)
        return ((width, height, 1), max(in_a_part // width, 1)) if width <= limit else None

    def _grid(self, groups: int) -> tuple[int, int, int]:
        limit = self.caps.max_workgroup_count
        depth = ceil_div(groups, limit * limit)
        if depth > limit:
            raise UnsupportedError(f"{self.operation}: {groups:,} workgroups are over this device's {limit}^3")
        height = ceil_div(groups, limit * depth)
        return ceil_div(groups, height * depth), height, depth


def is_long(estimate_us: float, caps: Caps) -> bool:
    return estimate_us > TRUSTED_US and caps.kind != "cpu"  # a CPU driver has no watchdog


def float_bits(value: float) -> int:
    """For a specialization constant, since those are all integers."""
    return int.from_bytes(struct.pack("<f", value), "little")


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def next_power_of_two(a: int) -> int:
    return 1 << max(a - 1, 0).bit_length()


def bucket(m: int) -> int:
    """Sizes that share a choice, and so their pipelines: about four steps to each doubling."""
    return next_power_of_two(m) if m <= 16 else round_up(m, max(8, next_power_of_two(m) // 8))
