"""What every attention kernel tells the planner: its parameters, their cost, and the sets worth trying."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from vkgemm._core.caps import Caps
from vkgemm._plan.attention.problem import Problem, element_bytes
from vkgemm._plan.paths import LANELESS_PATHS
from vkgemm._plan.plan import ceil_div, round_up
from vkgemm._plan.rates import lanes_for
from vkgemm._weights.formats import CHUNK_WEIGHTS, FORMATS

MOST_LOADS = 16  # of keys, or of values, that one invocation holds (shaders/attention/half_tiles.glsl)
SMALL_SHARED_BYTES = 72  # the IQ4 table, and the least array of a head's parts


@dataclass(frozen=True)
class Tiling(ABC):
    kernel: ClassVar[str]
    path: ClassVar[str]
    caution: ClassVar[float] = 1  # multiplies the estimate, where the model is known to flatter a kernel
    scales_late: ClassVar[bool] = True  # whether it can take LATE_SCALE (shaders/attention/ranges.glsl)
    redoes_rows_apart: ClassVar[bool] = False  # in a dispatch of their own (shaders/attention/second_pass.glsl)

    tile_rows: int
    tile_keys: int
    v_part: int

    @classmethod
    @abstractmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator["Tiling"]:
        """The parameters worth trying."""

    @abstractmethod
    def threads(self, caps: Caps) -> int: ...

    @abstractmethod
    def shared_bytes(self, problem: Problem, caps: Caps) -> int: ...

    @abstractmethod
    def registers(self, problem: Problem, caps: Caps) -> int:
        """Of each invocation, roughly."""

    @abstractmethod
    def constants(self, problem: Problem, caps: Caps) -> dict[str, int]: ...

    @property
    def parts(self) -> int:
        """The partial results that a workgroup gives for each row."""
        return 1

    @property
    def score_copies(self) -> int:
        """The subgroups that each take the softmax of the same scores."""
        return 1

    def module(self, caps: Caps) -> str:
        return self.kernel

    def waits(self, problem: Problem) -> int:
        """For memory, in one tile."""
        return 1

    def rows_for_each_read(self, caps: Caps) -> int:
        """Those that share one read of a key or value from shared memory."""
        return max(self.tile_rows * self.parts * caps.subgroup_size // self.threads(caps), 8)

    def lanes(self, problem: Problem, caps: Caps) -> int:
        if self.path not in LANELESS_PATHS:
            return caps.subgroup_size
        return lanes_for(caps, self.registers(problem, caps), self.threads(caps))

    def loads(self, problem: Problem, caps: Caps) -> tuple[int, ...]:
        """The loads of keys and of values that each invocation holds for a tile."""
        sides = ((round_up(problem.d, 16), problem.k_type), (self.v_part, problem.v_type))
        return tuple(ceil_div(self.tile_keys * width, load_length(type) * self.threads(caps)) for width, type in sides)

    def fetch_registers(self, problem: Problem, caps: Caps) -> int:
        words = (math.ceil(load_length(type) * element_bytes(type) / 4) for type in (problem.k_type, problem.v_type))
        return sum(count * each for count, each in zip(self.loads(problem, caps), words, strict=True))

    def _tile_bytes(self, problem: Problem, caps: Caps, one_buffer: bool, turns_values: bool = False) -> int:
        keys = self.tile_keys * (problem.k_terms * round_up(problem.d, 16) + 8)
        spare_pieces = self.v_part * (self.v_part <= 256) if turns_values else self.tile_keys
        values = self.v_part * self.tile_keys + 8 * spare_pieces
        small = 2 * self.threads(caps) + 4 * self.parts * self.tile_rows  # exponents, and which rows are deferred
        return 2 * (max(keys, values) if one_buffer else keys + values) + small


def amd_registers(threads: int) -> int:
    """The most that RADV gives each invocation of such a workgroup."""
    return min(255, (96 << 10) // threads)


def split_constants(problem: Problem) -> dict[str, int]:
    return {"Q_SPLIT": problem.q_terms > 1, "K_SPLIT": problem.k_terms > 1}


def load_length(type: str) -> int:
    return CHUNK_WEIGHTS if type in FORMATS else 8


def even_part(problem: Problem, most: int, multiple: int) -> int:
    """The width of the fewest equal parts into which the values' columns must be cut."""
    return round_up(ceil_div(problem.dv, ceil_div(problem.dv, most)), max(multiple, load_length(problem.v_type)))
