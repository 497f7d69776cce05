"""The bytes of a scaled format's block on the host: a float32 scale, then what it multiplies."""

import numpy as np
from numpy.typing import NDArray

from vkgemm._weights import bit_fields
from vkgemm._weights.formats import ScaledFormat

_NF4_BELOW_ZERO = (-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036)
_NF4_ABOVE_ZERO = (0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1)
_FP4_SIZES = np.array((0, 0.0625, 8, 12, 4, 6, 2, 3)) / 12
# The last is 480, not NaN, as in shaders/formats/fp8.glsl.
_FP8_SIZES = np.array([(code % 8 + 8 * (code > 7)) * 2.0 ** (max(code // 8, 1) - 10) for code in range(128)])
LEVELS = {
    "NF4": np.array((*_NF4_BELOW_ZERO, 0, *_NF4_ABOVE_ZERO), np.float32),
    "FP4": np.array((*_FP4_SIZES, *-_FP4_SIZES), np.float32),
    "FP8": np.array((*_FP8_SIZES, *-_FP8_SIZES), np.float32),
}


def decode(format: ScaledFormat, blocks: NDArray[np.uint8]) -> NDArray[np.float64]:
    """The weights `[..., group]` of blocks `[..., bytes]`."""
    import gguf

    scales, codes = np.ascontiguousarray(blocks[..., :4]).view("<f4").astype(np.float64), blocks[..., 4:]
    if format.family == "NVFP4":
        levels = gguf.dequantize(np.ascontiguousarray(codes), gguf.GGMLQuantizationType.NVFP4)
    else:
        levels = LEVELS[format.family][bit_fields.unpack(codes, format.bits)]
    return np.asarray(levels * scales)
