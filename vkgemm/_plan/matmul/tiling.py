"""What the planner asks of a product kernel and one set of its parameters."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from vkgemm._core.caps import Caps
from vkgemm._core.quirks import longest_sum
from vkgemm._plan.matmul.intel_tiles import intel_registers
from vkgemm._plan.matmul.narrowing import Narrowed, Order
from vkgemm._plan.matmul.problem import Problem
from vkgemm._plan.rates import lanes_for, rates_of
from vkgemm._weights.formats import CHUNK_WEIGHTS

STEP = 128  # splits of k, and narrowed rows, are whole multiples of this


class Work(NamedTuple):
    """What one workgroup does, for the cost model."""

    decodes: int  # for each element of k
    operand_reads: int  # from shared memory or the nearest cache, for each element of k
    round_length: int  # elements of k between two waits for memory
    registers: int  # of each invocation, roughly
    finished_sums: int
    prologue_us: float = 0  # before it starts


@dataclass(frozen=True)
class Tiling(ABC):
    kernel: ClassVar[str]
    path: ClassVar[str]
    uses_matrices: ClassVar[bool] = True
    gains_from_fixed_k: ClassVar[bool] = True
    convolves: ClassVar[bool] = False  # it has a variant on shaders/matmul/patches.glsl
    caution: ClassVar[float] = 1  # multiplies the estimate, for what the model cannot see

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

    def as_seen(self, problem: Problem) -> Problem:
        """With the types whose way the operands take through this kernel."""
        return problem

    def as_priced(self, problem: Problem) -> tuple[Problem, "Tiling"]:
        """What the cost model should count."""
        return self.as_seen(problem), self

    def sums_in_half(self, problem: Problem) -> bool:
        return problem.half_sums and self.uses_matrices

    def narrowing_suffix(self, problem: Problem) -> str:
        """Names the variant of narrow_rows.comp that scales rows to this kernel's range."""
        return ".half" * self.sums_in_half(problem)

    def narrowed(self, problem: Problem, caps: Caps) -> Narrowed | None:
        """How the pass before this kernel must lay out x, if there is one."""
        return Narrowed(Order.ROW_MAJOR) if self.is_narrowed else None

    @abstractmethod
    def work(self, problem: Problem, caps: Caps) -> Work: ...

    @property
    def is_narrowed(self) -> bool:
        return self.uses_matrices

    def unused_shared_bytes(self, caps: Caps) -> int:
        """Those that count against the device's limit, but take no room on a unit."""
        return 0

    def product_rate(self, problem: Problem, caps: Caps) -> float:
        """The multiply-adds that one unit does in a microsecond."""
        rates = rates_of(caps)
        return (rates.matrix_products if self.uses_matrices else rates.instructions) * (2 if problem.integer else 1)

    def lanes(self, problem: Problem, caps: Caps) -> int:
        if self.uses_matrices:
            return caps.subgroup_size
        return lanes_for(caps, self.registers(problem, caps), self.threads(caps))

    def least_lanes(self, problem: Problem, caps: Caps) -> int:
        """What the kernel can count on."""
        return min(caps.least_subgroup_size, self.lanes(problem, caps))

    def registers(self, problem: Problem, caps: Caps) -> int:
        """Of each invocation, in the main loop."""
        compiled = caps.vendor == "Intel" and intel_registers(self.kernel, tuple(vars(self).values()))
        return min(compiled, 128) if compiled else self.work(problem, caps).registers

    def module_suffix(self, problem: Problem, caps: Caps) -> str:
        return ""

    @property
    def narrows_own_rows(self) -> bool:
        return False

    @property
    def ranks_experts(self) -> bool:
        """Whether it includes shaders/matmul/ranked_experts.glsl."""
        return self.narrows_own_rows

    def takes_prologue(self, problem: Problem, caps: Caps) -> bool:
        return self.narrows_own_rows

    def reads_across(self, problem: Problem) -> tuple[bool, bool]:
        """Whether it reads x, and dense w, as they are stored. If not, a transposing copy comes first."""
        return False, False

    def may_split(self, caps: Caps) -> bool:
        return True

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


@dataclass(frozen=True)
class SharedTiling(PartedTiling):
    """For the kernels on shaders/matmul/shared_tiles.glsl."""

    buffers: int = 1

    def shared_bytes(self, problem: Problem, caps: Caps, split_length: int) -> int:
        return shared_tile_bytes(self.tile_m, self.tile_n, self.tile_k) * self.buffers + self._shift_bytes

    def constants(self, problem: Problem, caps: Caps, split_length: int) -> dict[str, int]:
        loading = chunk_loading(problem, self.tile_n * self.tile_k, self.threads(caps))
        return super().constants(problem, caps, split_length) | loading | {"BUFFERS": self.buffers}


def shared_tile_bytes(tile_m: int, tile_n: int, tile_k: int) -> int:
    return (tile_m + tile_n) * (2 * tile_k + 16)


def chunk_loading(problem: Problem, tile_weights: int, threads: int) -> dict[str, int]:
    """Whole chunks take fewer loads, which pays if half the invocations get one."""
    return {"BY_CHUNKS": 2 * tile_weights >= CHUNK_WEIGHTS * threads} if problem.quantized else {}
