"""The tiles that Intel's GPUs get. A lane there has 128 registers, half of what the other vendors' tiles assume.

Each figure is the most values that a lane holds at once, as `scripts/anv --verbose` reports it. A few over 128 are
spilled outside the main loop. A key is the tiling's first fields, so many of them as decide that figure.
"""

from collections.abc import Iterator

Geometry = tuple[int, ...]

_STRIDED = {(16, 16, 16, 16, 8): 125, (16, 64, 16, 16, 1): 112, (64, 16, 16, 16, 1): 110, (64, 64, 16, 16, 1): 114}
REGISTERS: dict[str, dict[Geometry, int]] = {
    "matvec": {(1, 2): 70, (2, 2): 85, (4, 2): 111, (1, 16): 80, (1, 32): 126, (2, 16): 101, (4, 16): 125},
    "matmul_plain": {(16, 64, 16, 4, 4): 122, (64, 64, 16, 8, 4): 99, (128, 128, 32, 8, 4): 96},
    "matmul_packed": {(64, 64, 32, 2, 4): 119},
    "matmul_bytes": {(16, 64, 32, 2, 4): 98, (64, 64, 64, 4, 4): 122, (128, 64, 64, 4, 4): 122},
    "matmul_coopmat": {
        (16, 64, 32, 16, 16): 133,
        (32, 64, 32, 16, 16): 119,
        (64, 64, 32, 16, 16): 103,
        (128, 128, 32, 16, 32): 126,
    },
    "matmul_direct": {
        (8, 16, 8, 16, 4): 96,
        (8, 16, 8, 16, 16): 96,
        (16, 16, 16, 16, 4): 110,
        (16, 16, 16, 16, 16): 110,
    },
    "matmul_strided": _STRIDED | {(128, 128, 16, 32, 1): 129},
    "matmul_bfloat": _STRIDED | {(128, 128, 16, 32, 1): 129},
    "matmul_split": {(32, 32, 8, 16, 2): 122, (64, 64, 8, 16, 1): 121},
    "integer_matvec": {(1, 2): 45, (1, 4): 67, (1, 8): 107, (2, 2): 59, (4, 2): 68, (4, 4): 96, (8, 2): 85},
    "integer_plain": {(32, 64, 64, 4, 4): 120, (64, 64, 64, 4, 4): 105},
    "integer_coopmat": {(32, 64, 64, 8, 16): 120, (64, 64, 64, 16, 16): 125},
}
# These fit only beside operands that take few registers on their way in. Each kernel says which those are.
FOR_LIGHT_OPERANDS = {
    (128, 128, 32, 16, 32),
    (16, 16, 16, 16, 8),
    (16, 64, 16, 16, 1),
    (64, 16, 16, 16, 1),
    (128, 128, 16, 32, 1),
    (64, 64, 64, 16, 16),
}


def intel_tiles(kernel: str, is_light: bool = True) -> Iterator[Geometry]:
    return (tile for tile in REGISTERS[kernel] if is_light or tile not in FOR_LIGHT_OPERANDS)


def intel_registers(kernel: str, fields: Geometry) -> int | None:
    return next((count for tile, count in REGISTERS.get(kernel, {}).items() if fields[: len(tile)] == tile), None)
