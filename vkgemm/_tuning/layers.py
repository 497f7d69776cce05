"""The weight matrices worth tuning: one of each shape and format."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vkgemm._weights.formats import FORMATS
from vkgemm._weights.quantized import DENSE_DTYPES, Quantized, from_blocks, join_rows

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
# A model multiplies each of these sets by the same rows, so it may join them, as examples/llama does.
_JOINED = (("attn_q", "attn_k", "attn_v"), ("ffn_gate", "ffn_up"))
_AFTER_A_FLOAT16_BUFFER = (".attn_output.weight", ".ffn_down.weight")


class Layer(NamedTuple):
    name: str | None
    format: str
    weights: Quantized | NDArray[Any]  # tuning reads its shape and format, not its values
    x_dtype: str = "float32"


def common_layers(small: bool) -> list[Layer]:
    return [
        Layer(None, format, from_blocks(np.zeros(n * FORMATS[format].row_bytes(k), np.uint8), format, (n, k)))
        for format, n, k in (SMALL_LAYERS if small else COMMON_LAYERS)
    ]


def model_layers(model: Mapping[str, Quantized | NDArray[Any]]) -> tuple[list[Layer], dict[str, list[str]]]:
    """Those that hold most of the model's bytes come first. Also the tensors that were left out, by the reason."""
    matrices: dict[str, Layer] = {}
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
            matrices[name] = Layer(name, format, tensor)
    in_half = [
        layer._replace(x_dtype="float16") for name, layer in matrices.items() if name.endswith(_AFTER_A_FLOAT16_BUFFER)
    ]
    groups: dict[object, list[list[Layer]]] = defaultdict(list)
    for parts in (*_joined_runs(matrices), *([layer] for layer in (*in_half, *matrices.values()))):
        rows = sum(len(part.weights) for part in parts)
        groups[parts[0].format, rows, parts[0].weights.shape[1], parts[0].x_dtype].append(parts)
    by_bytes = sorted(groups.values(), key=lambda group: -len(group) * sum(part.weights.nbytes for part in group[0]))
    return [_joined(group[0]) for group in by_bytes], dict(left_out)


def _joined_runs(matrices: Mapping[str, Layer]) -> Iterator[list[Layer]]:
    """Only neighbours of one format and width can be joined."""
    for prefix in dict.fromkeys(name.rsplit(".", 2)[0] for name in matrices):
        for roles in _JOINED:
            layers = filter(None, (matrices.get(f"{prefix}.{role}.weight") for role in roles))
            runs = (list(run) for _, run in groupby(layers, lambda layer: (layer.format, layer.weights.shape[1])))
            yield from (run for run in runs if len(run) > 1)


def _joined(parts: list[Layer]) -> Layer:
    if len(parts) == 1:
        return parts[0]
    name = " + ".join(str(part.name) for part in parts)
    return Layer(name, parts[0].format, join_rows(part.weights for part in parts))
