"""The workload for `scaled_mm`: 8-bit activations [m, k] times n × k weights, each with float32 scales."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._bench.linear import Answer, checked_columns, tolerance, weight_bytes
from vkgemm._bench.workload import Shape, Subject, Sweep, Trial, Workload
from vkgemm._core.dtypes import ELEMENT_TYPES, FLOAT8_TYPES
from vkgemm._weights.formats import FORMATS
from vkgemm._weights.samples import random_weights

# By the format of the weights.
ACTIVATION_TYPES = {"I8": "I8", "E4M3": "E4M3", "E5M2": "E5M2", "INT2_ROW": "I8"}
_GPU_DEFAULTS = Sweep(tuple(ACTIVATION_TYPES), ((4096, 14336),), (1, 4, 16, 128, 512, 2048))
_CPU_DEFAULTS = Sweep(("I8", "E4M3"), ((256, 512),), (1, 16))
_BLOCK = 128


def _scale_block(format: str, k: int) -> tuple[int, int]:
    """The rows and columns of weights that share a scale. Activations share one along the same columns."""
    return (_BLOCK, _BLOCK) if format in FLOAT8_TYPES else (1, k)


def _scale_shape(rows: int, k: int, block: tuple[int, int]) -> tuple[int, int]:
    return math.ceil(rows / block[0]), math.ceil(k / block[1])


def _footprint(format: str, shape: Shape, largest_m: int) -> tuple[int, int]:
    if format not in ACTIVATION_TYPES:
        raise vg.UnsupportedError(f"scaled_mm's weights must be one of {', '.join(ACTIVATION_TYPES)}")
    n, k = shape
    scale_rows, scale_columns = _scale_shape(n, k, _scale_block(format, k))
    codes = weight_bytes(format, n, k) if format in FORMATS else n * k
    return codes + 4 * scale_rows * scale_columns, largest_m * (k + 4 * scale_columns + 4 * n)


def _random_elements(name: str, shape: Shape, rng: np.random.Generator) -> NDArray[Any]:
    """Bell-shaped, and in the range of every type. Picking from 256 values is far quicker than drawing each."""
    half = np.clip(40 * rng.standard_normal(128), -127, 127)
    values = np.concatenate([half, -half]).astype(ELEMENT_TYPES[name])
    return np.frombuffer(rng.bytes(math.prod(shape)).translate(values.tobytes()), values.dtype).reshape(shape)


def _random_scales(shape: Shape, rng: np.random.Generator) -> NDArray[np.float32]:
    return rng.uniform(0.005, 0.02, shape).astype(np.float32)


def _scaled(values: NDArray[Any], scales: NDArray[Any], width: int) -> NDArray[Any]:
    """Each row has its own `scales`, one for every `width` values."""
    return np.asarray(values.astype(np.float32) * scales.repeat(width, axis=1)[:, : values.shape[1]])


class _Operands:
    """One output, whose leading rows serve every m and every format. Each format has its own activations."""

    def __init__(self, device: vg.Device, shape: Shape, largest_m: int) -> None:
        self._device, self._shape = device, shape
        self._out = vg.empty((largest_m, shape[0]), np.float32, device=device)

    def __call__(self, format: str) -> Subject:
        (n, k), largest_m, rng = self._shape, self._out.shape[0], np.random.default_rng(0)
        height, width = _scale_block(format, k)
        a = _random_elements(ACTIVATION_TYPES[format], (largest_m, k), rng)
        b = random_weights(format, (n, k)) if format in FORMATS else _random_elements(format, (n, k), rng)
        a_scale = _random_scales(_scale_shape(largest_m, k, (1, width)), rng)
        b_scale = _random_scales(_scale_shape(n, k, (height, width)), rng)

        columns = checked_columns(n)
        their_weights = _scaled(vg.dequantize(b[columns]), b_scale[np.array(columns) // height], width)
        x, activations = _scaled(a, a_scale, width), self._upload(a, a_scale)
        return Subject(
            upload=partial(self._upload, b, b_scale),
            trial=lambda m: self._trial(format, activations, Answer(x[:m], columns, their_weights), m),
        )

    def _upload(self, *arrays: Any) -> list[vg.Array]:
        return [vg.asarray(array, device=self._device) for array in arrays]

    def _trial(self, format: str, activations: list[vg.Array], answer: Answer, m: int) -> Trial:
        a, a_scale, out = (array[:m] for array in (*activations, self._out))
        return Trial(
            function=vg.scaled_mm,
            arguments=lambda b_and_scale: (a, b_and_scale[0], a_scale, b_and_scale[1]),
            keywords={"out": out},
            flops=2 * m * math.prod(self._shape),
            bytes_moved=sum(_footprint(format, self._shape, m)),
            tolerance=tolerance(format),
            poison=partial(answer.poison, out),
            error=partial(answer.error, lambda row: out[row].numpy()),
        )


SCALED_MM = Workload("scaled_mm", ("n", "k"), _GPU_DEFAULTS, _CPU_DEFAULTS, _footprint, _Operands)
