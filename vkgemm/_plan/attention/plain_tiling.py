"""Attention with no matrices."""

from collections.abc import Iterator
from dataclasses import dataclass

from vkgemm._core.caps import Caps
from vkgemm._plan.attention.problem import Problem
from vkgemm._plan.attention.tiling import Tiling, even_part
from vkgemm._plan.plan import ceil_div
from vkgemm._plan.rates import has_few_registers


@dataclass(frozen=True)
class Plain(Tiling):
    kernel = "attention_plain"
    path = "plain"
    scales_late = False  # it measured slower

    part_rows: int
    row_threads: int
    chunk_d: int
    chunk_keys: int

    @classmethod
    def options(cls, problem: Problem, caps: Caps) -> Iterator[Tiling]:
        v_part = even_part(problem, 128, 8)
        yield cls(4, 64, v_part, 1, 32, 32, 16)
        yield cls(16, 32, v_part, 2, 16, 32, 16)
        if has_few_registers(caps):
            yield cls(32, 32, v_part, 4, 32, 32, 16)
            yield cls(64, 64, v_part, 4, 32, 32, 16)
        elif caps.kind != "cpu":  # there, large unrolled tiles only slow the compiler
            yield cls(64, 64, v_part, 8, 16, 32, 8)
            yield cls(128, 64, v_part, 8, 16, 32, 16)

    def module(self, caps: Caps) -> str:
        """Loops that are unrolled by hand take Intel's compiler seconds, and too many registers."""
        return self.kernel + ".loops" * has_few_registers(caps)

    def threads(self, caps: Caps) -> int:
        return self.tile_rows // self.part_rows * self.row_threads

    def shared_bytes(self, problem: Problem, caps: Caps) -> int:
        scoring = (self.tile_rows + self.tile_keys) * (self.chunk_d + 4)
        weights = self.tile_rows * (self.tile_keys + 4)
        parts_end = max(scoring, weights) + self.tile_rows * self.row_threads
        return 4 * max(parts_end, weights + self.chunk_keys * self.v_part) + 16 * self.tile_rows + 8

    def registers(self, problem: Problem, caps: Caps) -> int:
        held = self.tile_rows * (self.v_part + self.tile_keys) // self.threads(caps) + 2 * self.part_rows
        return held + (95 if has_few_registers(caps) else 60)  # the first is fitted to Intel's compiler

    def waits(self, problem: Problem) -> int:
        return ceil_div(problem.d, self.chunk_d) + self.tile_keys // self.chunk_keys

    def rows_for_each_read(self, caps: Caps) -> int:
        return self.part_rows

    def loads(self, problem: Problem, caps: Caps) -> tuple[int, ...]:
        return (0, 0)

    def constants(self, problem: Problem, caps: Caps) -> dict[str, int]:
        lacks_room = has_few_registers(caps) and (problem.is_paged or "F32" in (problem.k_type, problem.v_type))
        return {
            **({"FETCHES_AHEAD": False} if lacks_room else {}),
            "PART_ROWS": self.part_rows,
            "PART_KEYS": self.tile_keys // self.row_threads,
            "ROW_THREADS": self.row_threads,
            "CHUNK_D": self.chunk_d,
            "CHUNK_KEYS": self.chunk_keys,
            "UNROLLED": 1 if caps.kind == "cpu" or has_few_registers(caps) else self.chunk_d // 4,
        }
