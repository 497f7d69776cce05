"""Every name of diffusers that is not public. tests/diffusers/test_diffusers_compat.py holds each to what we assume."""

from collections.abc import Mapping
from typing import cast

import gguf
import torch

import vkgemm as vg

try:
    from diffusers import ModelMixin
except ModuleNotFoundError:
    advice = 'vkgemm.diffusers needs diffusers, and so `pip install ".[diffusers]"` in vkgemm\'s clone'
    raise ModuleNotFoundError(advice, name="diffusers") from None
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from diffusers.quantizers.gguf.utils import GGUFParameter


def as_bytes(blocks: torch.Tensor, format: str) -> torch.Tensor:
    """Rows of blocks, as a tensor that keeps its format when diffusers splits or joins it."""
    return cast(torch.Tensor, GGUFParameter(blocks, quant_type=gguf.GGMLQuantizationType[format]))


def as_weights(tensor: torch.Tensor) -> vg.Quantized | None:
    """The inverse of `as_bytes`. None for any other tensor."""
    if not isinstance(tensor, GGUFParameter):
        return None
    return vg.from_blocks(tensor.as_tensor().contiguous().numpy(), tensor.quant_type.name, tensor.quant_shape)


def renamed(model: ModelMixin, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor] | None:
    """From the names of a model's makers to diffusers' own. None if diffusers knows no others for this class."""
    row = SINGLE_FILE_LOADABLE_CLASSES.get(type(model).__name__)
    return dict(row["checkpoint_mapping_fn"](checkpoint=dict(tensors), config=model.config)) if row else None


def stays_float32(model: ModelMixin, name: str) -> bool:
    return not set(name.split(".")).isdisjoint(model._keep_in_fp32_modules or ())


def may_be_unused(model: ModelMixin) -> list[str]:
    """Patterns for the tensors that checkpoints have, and the model does not need."""
    return list(model._keys_to_ignore_on_load_unexpected or ())
