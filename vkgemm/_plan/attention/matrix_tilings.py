"""Attention on matrices that need no lane order."""

from collections.abc import Iterator
from dataclasses import dataclass

from vkgemm._core.caps import Caps
from vkgemm._plan.attention.problem import Problem
from vkgemm._plan.attention.tiling import Tiling, even_part, split_constants
from vkgemm._plan.paths import largest_matrix_shape, shape_constants
from vkgemm._plan.plan import round_up
from vkgemm._plan.rates import has_few_registers

# Subgroups, keys, and whether the values take the keys' place in shared memory.
STAGED_TILES = (
    (1, 16, True),
    (1, 32, True),
    (2, 32, True),
    (4, 16, True),
    (4, 32, True),
    (8, 32, False),
    (8, 48, False),
)
SPLIT_STAGED_TILES = (*STAGED_TILES, (2, 16, True))  # split queries may leave no room for four subgroups
CPU_STAGED_TILES = ((1, 16, True), (4, 16, False))
# Rows, keys, invocations, and the same.
SUM_COLUMNS = 32  # as in shaders/attention/attention_coopmat2.comp
TENSOR_TILES = (
    (16, 32, 32, True),
    (32, 16, 128, True),
    (32, 64, 128, True),
    (64, 32, 128, False),
    (128, 32, 256, False),
    (128, 64, 256, False),
)


@dataclass(frozen=True)
class Staged(Tiling):
    kernel = "attention_coopmat"
    path = "coopmat"
    scales_late = False  # its tops have margins, which are in true scores

    one_buffer: bool

    @classmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator[Tiling]:
        shape = largest_matrix_shape(caps, "F32")
        if shape is None or shape._replace(sums="F16") not in caps.matrix_shapes:
            return
        if not shape.m <= caps.subgroup_size <= shape.m * shape.n // 4:
            return
        # On a CPU, each unrolled product costs the compiler a tenth of a second.
        v_part = even_part(problem, 32 if caps.kind == "cpu" else 8 * shape.n, shape.n)
        tiles = CPU_STAGED_TILES if caps.kind == "cpu" else SPLIT_STAGED_TILES if problem.q_terms > 1 else STAGED_TILES
        for subgroups, keys, one_buffer in tiles:
            if keys <= 4 * shape.n:
                yield cls(subgroups * shape.m, keys, v_part, one_buffer)

    def module(self, caps: Caps) -> str:
        """Loops that are unrolled by hand take Mesa half a minute and 4 GB to compile."""
        return self.kernel + ".loops" * (caps.vendor != "NVIDIA")

    def threads(self, caps: Caps) -> int:
        return self.tile_rows // shape_constants(caps, "F32")["SHAPE_M"] * caps.subgroup_size

    def shared_bytes(self, problem: Problem, caps: Caps) -> int:
        query_bytes = 0 if _keeps_queries(problem, caps) else 2 * (problem.q_terms * round_up(problem.d, 16) + 8)
        exchange_bytes = max(2 * self.tile_keys, 4 * shape_constants(caps, "F32")["SHAPE_N"]) + 16
        return self._tile_bytes(problem, caps, self.one_buffer) + self.tile_rows * (query_bytes + exchange_bytes) + 16

    def registers(self, problem: Problem, caps: Caps) -> int:
        query = problem.q_terms * problem.d // 2 * _keeps_queries(problem, caps)
        sums = self.tile_rows * (self.v_part + self.tile_keys + 32 + query) // self.threads(caps)
        least = 255 * has_few_registers(caps)  # Intel's compiler finds more than that live in every tile
        return max(sums + self.fetch_registers(problem, caps) + 30, least)

    def constants(self, problem: Problem, caps: Caps) -> dict[str, int]:
        return {
            "TILE_ROWS": self.tile_rows,
            "TILE_KEYS": self.tile_keys,
            **split_constants(problem),
            **shape_constants(caps, "F32"),
            "ONE_BUFFER": self.one_buffer,
            "MAY_DIVERGE": caps.kind != "cpu" or self.threads(caps) == caps.subgroup_size,
            "KEEPS_QUERIES": _keeps_queries(problem, caps),
        }


def _keeps_queries(problem: Problem, caps: Caps) -> bool:
    """In registers. That unrolls their products, and for split operands a CPU's compiler would take minutes."""
    return problem.q_terms * problem.d <= 128 and (caps.kind != "cpu" or problem.score_products == 1)


@dataclass(frozen=True)
class Tensor(Tiling):
    kernel = "attention_coopmat2"
    path = "coopmat2"
    caution = 1.4  # the direct kernel was faster on every problem timed, short sequences too
    redoes_rows_apart = True

    invocations: int
    one_buffer: bool

    @classmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator[Tiling]:
        v_part, padded_d = even_part(problem, 128, 16), round_up(problem.d, 16)
        for rows, keys, invocations, one_buffer in TENSOR_TILES if padded_d <= caps.coopmat2_max_dimension else ():
            if any(
                shape[3:] == ("F16", "F32", invocations)
                and shape.divides(rows, keys, padded_d)
                and shape.divides(rows, v_part, keys)
                and shape.divides(rows, SUM_COLUMNS, keys)
                and shape.divides(rows, padded_d, keys)  # the queries may start as sums
                for shape in caps.workgroup_shapes
            ):
                yield cls(rows, keys, v_part, invocations, one_buffer)

    def threads(self, caps: Caps) -> int:
        return self.invocations

    def shared_bytes(self, problem: Problem, caps: Caps) -> int:
        tiles = self._tile_bytes(problem, caps, self.one_buffer)
        return caps.coopmat2_reserved_shared_memory + tiles + 24 * self.tile_rows

    def registers(self, problem: Problem, caps: Caps) -> int:
        held = self.tile_rows * (self.v_part + problem.q_terms * problem.d // 2 + self.tile_keys) // self.invocations
        needed = held + self.fetch_registers(problem, caps) + 40
        return min(needed, 255) if self.tile_keys == 16 else needed  # the last resort for wide heads may spill

    def constants(self, problem: Problem, caps: Caps) -> dict[str, int]:
        return {
            "TILE_ROWS": self.tile_rows,
            "TILE_KEYS": self.tile_keys,
            **split_constants(problem),
            "ONE_BUFFER": self.one_buffer,
        }
