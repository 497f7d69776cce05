"""What every maker's reader works with: the checked parts of one layer, and the recipe that it makes of them."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from vkgemm._weights.gguf.messages import BadFileError, quote
from vkgemm._weights.quantized import Quantized
from vkgemm._weights.safetensors.blocks import Shape
from vkgemm._weights.safetensors.file import Stored

FLOATS = ("F16", "BF16", "F32")
EXPONENTS = ("U8", "F8_E8M0")  # as scales, both are powers of two
Config = Mapping[str, Any]


class Layer(NamedTuple):
    shape: Shape
    nbytes: int  # about, on the device
    read: Callable[[], Quantized]


class Parts:
    """The tensors whose names start with `stem`. Those that a reader takes are hidden from the user."""

    def __init__(self, tensors: Mapping[str, Stored], stem: str) -> None:
        self._tensors, self.stem, self.taken = tensors, stem, set[str]()

    def __contains__(self, suffix: str) -> bool:
        return self.stem + suffix in self._tensors

    def take(self, suffix: str, types: tuple[str, ...] | None, shape: Shape | None = None, rank: int = 0) -> Stored:
        """`rank` is the fewest axes that it may have."""
        name = self.stem + suffix
        if name not in self._tensors:
            raise BadFileError(f"{quote(name)} is missing; if it is in another shard, pass the model's folder")
        tensor = self._tensors[name]
        if types and tensor.type not in types:
            raise BadFileError(f"{quote(name)} has the type {tensor.type}, and only {', '.join(types)} can be decoded")
        if shape not in (None, tensor.shape) or len(tensor.shape) < rank or not tensor.nbytes:
            wanted = shape or f"at least {rank} axes, none empty"
            raise BadFileError(f"{quote(name)} has the shape {tensor.shape}, and the layer needs {wanted}")
        self.taken.add(name)
        return tensor

    def take_matrix(self, suffix: str, types: tuple[str, ...]) -> Stored:
        return self.take(suffix, types, self.take(suffix, types, rank=2).shape[-2:])


def read_scales(stored: Stored) -> NDArray[np.float32]:
    values = stored.read()
    scales = (values.view(ml_dtypes.float8_e8m0fnu) if stored.type in EXPONENTS else values).astype(np.float32)
    if not np.isfinite(scales).all():
        raise BadFileError(f"{quote(stored.name)} holds NaN or infinity")
    return scales


def read_groups(stored: Stored, count: int) -> NDArray[Any]:
    groups = stored.read()
    if not np.array_equal(np.unique(groups), np.arange(count)):
        raise BadFileError(f"{quote(stored.name)} does not name each of the layer's {count} groups, and no other")
    return groups


class Tiling(NamedTuple):
    """How many rows and columns of weights `[..., n, k]` share a scale."""

    shape: Shape
    height: int
    width: int

    @classmethod
    def of(cls, shape: Shape, scales: Stored, tiles: list[Shape]) -> "Tiling":
        """The first of `tiles` that the scales' shape fits, or else whole rows, or whole matrices."""
        *leading, n, k = shape
        for tiling in (cls(shape, *tile) for tile in (*tiles, (1, k), (n, k))):
            grid = tiling.grid
            is_squeezed = grid[-1] == 1 and scales.shape in (grid[:-1], tuple(leading) if grid[-2] == 1 else None)
            if scales.shape == grid or is_squeezed:
                return tiling
        raise BadFileError(
            f"{quote(scales.name)} has the shape {scales.shape}, which for weights {shape} is no scale for the "
            f"matrix, for each row, or for each block of {' or '.join(map(str, tiles)) or 'a size in the config'}"
        )

    @property
    def grid(self) -> Shape:
        return (*self.shape[:-2], -(-self.shape[-2] // self.height), -(-self.shape[-1] // self.width))

    def by_rows(self, values: NDArray[Any]) -> NDArray[Any]:
        """`[rows, groups]`, from one value for each tile."""
        rows = values.reshape(self.grid)[..., np.arange(self.shape[-2]) // self.height, :]
        return rows.reshape(math.prod(self.shape[:-1]), -1)


def sizes_in(name: str, value: Any, count: int) -> Shape:
    """Checks numbers that come from a config."""
    sizes = tuple(value) if isinstance(value, list) else (value,)
    if len(sizes) != count or not all(type(size) is int and 0 < size < 1 << 31 for size in sizes):
        raise BadFileError(f"its {name} is {quote(value)}, where {count} positive whole number(s) belong")
    return sizes
