"""A pipeline's transformer or UNet from a GGUF file. Its matrices stay in their blocks."""

import re
import warnings
from collections.abc import Mapping

import numpy as np
import torch
from accelerate import init_empty_weights
from diffusers import ModelMixin
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._backend import GGUFModel, quote
from vkgemm._checkpoints.errors import UnsupportedCheckpointError
from vkgemm.diffusers._compat import as_bytes, as_weights, may_be_unused, renamed, stays_float32
from vkgemm.torch._device.devices import device_at
from vkgemm.torch._quantization.quantize import as_parameter, matrices_of
from vkgemm.torch._quantization.tensor import QuantizedTensor

# ComfyUI's converter flattens a tensor whose rows do not fill its blocks, and keeps the true shape under this key.
_TRUE_SHAPE = "comfy.gguf.orig_shape."
_PREFIX = "model.diffusion_model."  # of a whole checkpoint's denoiser


def denoiser_from(
    file: GGUFModel, kind: type[ModelMixin], config: Mapping[str, object], dtype: torch.dtype
) -> ModelMixin:
    """On the CPU, from where it can go to the device as it is."""
    with init_empty_weights():
        model: ModelMixin = kind.from_config(config)
    expected, matrices = model.state_dict(), dict(matrices_of(model))
    tensors = _by_diffusers_names(file, model)
    for name, like in expected.items():
        weights = as_weights(tensors[name])
        if (shape := tuple((tensors[name] if weights is None else weights).shape)) != like.shape:
            raise ValueError(f"{file.path}: {name} is {shape}, but the pipeline's config makes it {tuple(like.shape)}")
    for name in expected:
        tensor, own_dtype = tensors.pop(name), torch.float32 if stays_float32(model, name) else dtype
        if (weights := as_weights(tensor)) is None:
            tensors[name] = tensor.to(own_dtype if tensor.is_floating_point() else tensor.dtype, copy=True)
        elif name in matrices:
            tensors[name] = as_parameter(
                QuantizedTensor.over(vg.asarray(weights, device=device_at(0)), own_dtype), True
            )
        else:
            tensors[name] = torch.from_numpy(vg.dequantize(weights)).to(own_dtype)
    model.requires_grad_(False).load_state_dict({name: tensors[name] for name in expected}, assign=True)
    return model.eval()


def _by_diffusers_names(file: GGUFModel, model: ModelMixin) -> dict[str, torch.Tensor]:
    """Exactly the tensors that the model has, or an error that names the first to differ."""
    expected, mismatch = model.state_dict().keys(), f"{file.path} is no {type(model).__name__} of this pipeline's size"
    given = {name: _tensor_of(file, name) for name in file}
    tensors = {name.removeprefix(_PREFIX): tensor for name, tensor in given.items()}
    if not expected <= tensors.keys():
        try:
            # Some converters want the prefix, and the others take it off.
            converted = renamed(model, {_PREFIX + name: tensor for name, tensor in tensors.items()})
        except (KeyError, IndexError, RuntimeError) as error:
            if expected.isdisjoint(tensors):
                raise UnsupportedCheckpointError(
                    f"{mismatch}: diffusers cannot rename its tensors ({error!r})"
                ) from None
            converted = None
        tensors = max(tensors, converted or {}, key=lambda each: len(expected & each.keys()))
    if missing := [name for name in expected if name not in tensors]:
        raise UnsupportedCheckpointError(f"{mismatch}: it lacks {missing[0]}")
    spare = (name for name in tensors if name not in expected)
    if unused := [name for name in spare if not any(re.search(each, name) for each in may_be_unused(model))]:
        raise UnsupportedCheckpointError(f"{mismatch}: the model has no {quote(unused[0])}")
    return tensors


def _tensor_of(file: GGUFModel, name: str) -> torch.Tensor:
    """A view of the file, unless it was flattened."""
    stored, shape = file[name], file.metadata.get(_TRUE_SHAPE + name)
    if shape is not None and tuple(shape) != stored.shape:
        return torch.from_numpy(vg.dequantize(stored).reshape(tuple(shape)))
    if isinstance(stored, vg.Quantized):
        return as_bytes(_viewed(stored.blocks.reshape(*stored.shape[:-1], -1)), stored.format)
    return _viewed(stored.view(np.int16)).view(torch.bfloat16) if stored.dtype == vg.bfloat16 else _viewed(stored)


def _viewed(array: NDArray[np.generic]) -> torch.Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # and nothing writes it
        return torch.from_numpy(array)
