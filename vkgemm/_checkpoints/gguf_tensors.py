"""A GGUF file's tensors as the converter was given them, but still under the file's names."""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np

from vkgemm._checkpoints.gguf_config import architecture_of, naming_the_file
from vkgemm._checkpoints.gguf_keys import Keys
from vkgemm._checkpoints.gguf_steps import Stored, Tensors, Unread, decoded, part_of
from vkgemm._checkpoints.rope import TABLES
from vkgemm._checkpoints.sizes import layer_of
from vkgemm._weights.gguf.messages import BadFileError, quote
from vkgemm._weights.gguf.model import GGUFModel
from vkgemm._weights.quantized import DENSE_DTYPES, Quantized, dequantize
from vkgemm._weights.safetensors.blocks import assemble, fp8_weights

Shapes = Mapping[str, tuple[int, ...]]

# The converter may join the rows of these, in this order.
_FUSED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
}
# The converter adds axes to these, or drops some.
_RESHAPED = (".ssm_a", ".ssm_d", ".ssm_norm.weight", "conv1d.weight", "conv.weight", "ffn_gate_inp_shexp.weight")


def restored_tensors(file: GGUFModel, wanted: Shapes) -> Tensors:
    """`wanted` has the shapes of the model's tensors, under the file's names. No values are read yet."""
    keys = Keys(file)
    tensors = {
        name: Unread(file[name].shape, partial(file.__getitem__, name))
        for name in file
        # The config has the tables. The last blocks may predict tokens further ahead, which the model does not.
        if name not in TABLES and not keys.layers <= int(layer_of(name) or 0) < keys.size("block_count")
    }
    with naming_the_file(file):
        if scalar := next((name for name, each in tensors.items() if not each.shape), None):
            raise ValueError(f"its tensor {quote(scalar)} has no axis")
        _apply_scales(tensors, file, wanted)
        _split_fused(tensors, wanted)
        for step in architecture_of(keys).steps:
            step(tensors, keys)
    for name in tensors.keys() & wanted.keys():
        if name.endswith(".ssm_a"):
            tensors[name] = tensors[name].then(lambda rates: np.log(-dequantize(rates)))
        if name.endswith(_RESHAPED) and math.prod(tensors[name].shape) == math.prod(wanted[name]):
            tensors[name] = Unread(wanted[name], partial(_reshaped, tensors[name], wanted[name]))
    return tensors


def _reshaped(tensor: Unread, shape: tuple[int, ...]) -> Stored:
    return dequantize(tensor.read()).reshape(shape)


def _apply_scales(tensors: Tensors, file: GGUFModel, wanted: Shapes) -> None:
    """FP8 and NVFP4 weights may have a factor for each matrix, in a tensor of its own."""
    for name in [name for name in tensors if name.endswith(".weight")]:
        stem, weights = name.removesuffix("weight"), file[name]
        tensors.pop(f"{stem}input_scale", None)  # it serves to round the activations, which we do not
        scales = None if f"{stem}scale" in wanted else tensors.pop(f"{stem}scale", None)
        if scales and (weights.ndim < 2 or math.prod(scales.shape) != math.prod(weights.shape[:-2])):
            raise ValueError(f"its tensor {stem + 'scale'!r} must have one value for each matrix")
        if scales or _is_fp8(weights):
            tensors[name] = tensors[name].then(partial(_scaled, name, scales))


def _is_fp8(weights: Stored) -> bool:
    return isinstance(weights, np.ndarray) and weights.dtype == DENSE_DTYPES["F8_E4M3"]


def _scaled(name: str, scales: Unread | None, weights: Stored) -> Stored:
    shape = weights.shape
    factors = np.ones(shape[:-1], np.float32)  # of each row
    if scales:
        factors *= dequantize(scales.read()).reshape(*shape[:-2], 1)
    try:
        if isinstance(weights, Quantized) and weights.format == "NVFP4":
            blocks = weights.blocks.reshape(factors.size, -1)
            return assemble("NVFP4_ROW", shape, factors.reshape(-1, 1), blocks.__getitem__)
        if isinstance(weights, np.ndarray) and _is_fp8(weights) and shape[-1] % 32 == 0:
            codes = weights.view(np.uint8).reshape(factors.size, -1)
            return fp8_weights(shape, codes.__getitem__, factors.reshape(-1, 1), np.zeros(shape[-1], int))
    except BadFileError as cause:
        raise ValueError(f"{name}: {cause}") from None
    return decoded(dequantize(weights) * factors[..., None])


def _split_fused(tensors: Tensors, wanted: Shapes) -> None:
    for name in tensors.keys() - wanted.keys():
        fused = part_of(name)
        parts = [part for each in _FUSED.get(fused, ()) if (part := name.replace(fused, each)) in wanted]
        sizes = [wanted[part][0] for part in parts]
        if parts and tensors.keys().isdisjoint(parts) and tensors[name].shape[:1] == (sum(sizes),):
            whole = tensors.pop(name)
            tensors |= zip(parts, map(whole.rows, np.split(np.arange(sum(sizes)), np.cumsum(sizes))), strict=False)
