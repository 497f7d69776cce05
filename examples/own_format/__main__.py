"""Adds a weight format with one shader: 4-bit codes into levels that are fitted to the weights.

Run it with `scripts/run --shader-tools python -m examples.own_format`.
"""

import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg

GROUP = 64
TOLERANCE = 1e-5


def encode(w: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """The levels, each group's scale, and a code for each weight. Each level stands for a sixteenth of the weights."""
    groups = w.reshape(-1, GROUP)
    scales = np.abs(groups).max(axis=1, keepdims=True)
    unit = groups / np.where(scales, scales, 1)
    levels = np.quantile(unit, (np.arange(16) + 0.5) / 16)
    return levels, scales, np.searchsorted((levels[1:] + levels[:-1]) / 2, unit).astype(np.uint8)


class Layer:
    def __init__(self, kernel: vg.Kernel, w: NDArray[Any]) -> None:
        levels, scales, codes = encode(w)
        self._kernel, self._shape = kernel, w.shape
        self._stored = [vg.asarray(each) for each in (levels, scales, codes[:, ::2] | codes[:, 1::2] << 4)]

    def __call__(self, x: vg.Array) -> vg.Array:
        """x is float32 `[m, k]`."""
        n, k = self._shape
        y = vg.empty((len(x), n))
        self._kernel((n, len(x)), x, *self._stored, y, n, k)
        return y


def main() -> int:
    command = ["glslc", "--target-env=vulkan1.2", str(Path(__file__).with_name("linear.comp")), "-o", "-"]
    spirv = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    kernel = vg.Kernel(spirv, writes=["y"], constants={"GROUP": GROUP}, name="table_linear")

    rng = np.random.default_rng(0)
    w, inputs = rng.standard_normal((96, 1024)), rng.standard_normal((3, 1024), np.float32)
    layer, x = Layer(kernel, w), vg.zeros(inputs.shape)
    with x.device.capture() as graph:  # vkgemm puts the barriers between its kernels and ours
        y = vg.relu(layer(x * 2))
    x.copy_from(inputs)
    graph.replay()

    levels, scales, codes = encode(w)
    expected = np.maximum(2 * inputs @ (levels[codes] * scales).reshape(w.shape).T, 0)
    error = np.linalg.norm(y.numpy() - expected) / np.linalg.norm(expected)
    print(f"error against float64 on the decoded weights: {error:.1e}")
    return int(not error < TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
