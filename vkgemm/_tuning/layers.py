"""The weight matrices worth tuning: one of each shape and format."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vkgemm._weights.formats import FORMATS
from vkgemm._weights.quantized import DENSE_DTYPES, Quantized, from_blocks

# The projections of an 8B model with 4096 channels, in the formats of Q4_K_M.
COMMON_LAYERS = (
    ("Q4_K", 14336, 4096),
    ("Q4_K", 4096, 14336),
    ("Q6_K", 4096, 14336),
    ("Q4_K", 4096, 4096),
    ("Q4_K", 1024, 4096),
    ("Q6_K", 1024, 4096),
)
SMALL_LAYERS = (("Q4_K", 256, 512),)
_DENSE_NAMES = {DENSE_DTYPES[name]: name for name in ("F32", "F16", "BF16")}


class Layer(NamedTuple):
    name: str | None
    format: str
    weights: Quantized | NDArray[Any]  # tuning reads its shape and format, not its values


def common_layers(small: bool) -> list[Layer]:
    return [
        Layer(None, format, from_blocks(np.zeros(n * FORMATS[format].row_bytes(k), np.uint8), format, (n, k)))
        for format, n, k in (SMALL_LAYERS if small else COMMON_LAYERS)
    ]


def model_layers(model: Mapping[str, Quantized | NDArray[Any]]) -> tuple[list[Layer], dict[str, list[str]]]:
    """Those that hold most of the model's bytes come first. Also the tensors that were left out, by the reason."""
    groups: dict[object, list[Layer]] = defaultdict(list)
    left_out: dict[str, list[str]] = defaultdict(list)
    for name in model:
        # The embedding is only looked up, unless it serves as the output layer too.
        if name == "token_embd.weight" and "output.weight" in model:
            continue
        try:
            tensor = model[name]
        except ValueError:
            left_out["the format is unknown"].append(name)
            continue
        if tensor.ndim < 2 or 0 in tensor.shape:
            continue
        format = tensor.format if isinstance(tensor, Quantized) else _DENSE_NAMES.get(tensor.dtype, str(tensor.dtype))
        if tensor.ndim > 2:
            left_out["only matrices are tuned"].append(name)
        elif format not in (*FORMATS, *_DENSE_NAMES.values()):
            left_out[f"no kernel reads {format}"].append(name)
        else:
            groups[format, tensor.shape].append(Layer(name, format, tensor))
    by_bytes = sorted(groups.values(), key=lambda group: -len(group) * group[0].weights.nbytes)
    return [group[0] for group in by_bytes], dict(left_out)
