"""What the planner asks of a product kernel and one set of its parameters."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from vkgemm._core.caps import Caps
from vkgemm._core.quirks import longest_sum
from vkgemm._plan.matmul.narrowing import Narrowed, Order
from vkgemm._plan.matmul.problem import Problem

STEP = 128  # splits of k, and narrowed rows, are whole multiples of this


class Work(NamedTuple):
    """What one workgroup does, for the cost model."""

    decodes: int  # for each element of k
    operand_reads: int  # from shared memory or the nearest cache, for each element of k
    round_length: int  # elements of k between two waits for memory
    registers: int  # of each invocation, roughly
    finished_sums: int


@dataclass(frozen=True)
class Tiling(ABC):
    kernel: ClassVar[str]
    path: ClassVar[str]
    uses_matrices: ClassVar[bool] = True

    tile_m: int
    tile_n: int

    @classmethod
    @abstractmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator["Tiling"]:
        """The parameters worth trying."""

    @abstractmethod
    def threads(self, caps: Caps) -> int: ...

    @abstractmethod
    def shared_bytes(self, problem: Problem, caps: Caps, split_length: int) -> int: ...

    def constants(self, problem: Problem, caps: Caps, split_length: int) -> dict[str, int]:
        return {"TILE_M": self.tile_m, "TILE_N": self.tile_n}

    def sums_in_half(self, problem: Problem) -> bool:
        return problem.half_sums and self.uses_matrices

    def narrowed(self, problem: Problem, caps: Caps) -> Narrowed | None:
        """How the pass before this kernel must lay out x, if there is one."""
        return Narrowed(Order.ROW_MAJOR) if self.is_narrowed else None

    @abstractmethod
    def work(self, problem: Problem, caps: Caps) -> Work: ...

    @property
    def is_narrowed(self) -> bool:
        return self.uses_matrices

    def module_suffix(self, caps: Caps) -> str:
        return ""

    @property
    def takes_prologue(self) -> bool:
        return False

    def longest_split(self, caps: Caps) -> int:
        return longest_sum(caps)

    @property
    def k_multiple(self) -> int:
        return STEP

    @property
    def _shift_bytes(self) -> int:
        """Of shared memory, for the rows' powers of two."""
        return 4 * (self.tile_m + self.tile_n)


@dataclass(frozen=True)
class PartedTiling(Tiling):
    """Tiles in shared memory. Each part of the result goes to a subgroup's matrices, or else to one invocation."""

    tile_k: int
    part_m: int
    part_n: int

    def threads(self, caps: Caps) -> int:
        return self._parts * (caps.subgroup_size if self.uses_matrices else 1)

    def constants(self, problem: Problem, caps: Caps, split_length: int) -> dict[str, int]:
        return super().constants(problem, caps, split_length) | {
            "TILE_K": self.tile_k,
            "PART_M": self.part_m,
            "PART_N": self.part_n,
        }

    @property
    def _parts(self) -> int:
        return self.tile_m // self.part_m * (self.tile_n // self.part_n)

    @property
    def _operand_reads(self) -> int:
        return self._parts * (self.part_m + self.part_n)
