"""Which calls a recorded step can stand for, and the tensors that it takes from them."""

from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from vkgemm.torch._compat import NAME, has_function_modes, has_modes, is_transformed
from vkgemm.torch._device.tensors import DTYPES, is_ours
from vkgemm.transformers._compat.models import POSITION_SHIFT
from vkgemm.transformers._generation.parts import is_multimodal

Inputs = dict[str, Tensor]  # by the model's names. Each has a value for every token, and the ids or embeddings lead
Layout = tuple[tuple[str, tuple[int, ...], torch.dtype], ...]  # what one recording serves

_AXES = {"input_ids": 2, "inputs_embeds": 3, "per_layer_inputs": 4}
_UNDERSTOOD = {*_AXES, "position_ids", "attention_mask", "cache", "use_cache", "return_dict"}
_UNDERSTOOD |= {"logits_to_keep"}  # a hint that some heads hand down. They slice the result themselves too


def token_axis(name: str, tensor: Tensor) -> int:
    """Multimodal rope has its axes of position first, as `[axes, batch, tokens]`."""
    return tensor.ndim - 1 if name == "position_ids" else 1


def tensors_of(given: Mapping[str, object]) -> Inputs:
    return cast(Inputs, {name: given[name] for name in (*_AXES, "position_ids") if given.get(name) is not None})


def lead_of(inputs: Inputs) -> Tensor:
    return next(iter(inputs.values()))


def layout_of(inputs: Inputs, tokens: int | None = None) -> Layout:
    """That of the inputs once they have so many tokens, and a row for each sequence."""
    batch, layout = len(lead_of(inputs)), []
    for name, each in inputs.items():
        shape, axis = each.shape, token_axis(name, each)
        layout.append((name, (*shape[: axis - 1], batch, tokens or shape[axis], *shape[axis + 1 :]), each.dtype))
    return tuple(layout)


def uses_cache(base: PreTrainedModel, given: Mapping[str, object]) -> bool:
    asked = given.get("use_cache")
    return bool(getattr(base.config.get_text_config(), "use_cache", False) if asked is None else asked)


def is_inference() -> bool:
    """Whether nothing needs to see a call's operators."""
    is_watched = torch.is_grad_enabled() or has_modes() or has_function_modes() or is_transformed()
    return not (is_watched or torch.is_autocast_enabled(NAME))


def is_idle(config: PreTrainedConfig, name: str, value: object) -> bool:
    """Whether an argument means the same as leaving it out."""
    if value is None or (value is False and name.startswith("output_")):
        return True
    if name == "mm_encoder_outputs":
        return isinstance(value, dict) and not value
    if name == "mm_token_type_ids" or (name == "token_type_ids" and is_multimodal(config)):
        return isinstance(value, Tensor) and not value.any()  # they mark the tokens that are not text
    return name.startswith("vision_feature_")  # which choose among a tower's outputs


def inputs_in(base: PreTrainedModel, given: Mapping[str, object]) -> Inputs | None:
    """None if a call asks for anything that a recorded step lacks."""
    if not is_inference() or given.get("return_dict") is False or not uses_cache(base, given):
        return None
    if not all(is_idle(base.config, name, value) for name, value in given.items() if name not in _UNDERSTOOD):
        return None
    inputs = tensors_of(given)
    if ("input_ids" in inputs) == ("inputs_embeds" in inputs) or not all(map(is_ours, inputs.values())):
        return None
    if "position_ids" not in inputs and vars(base).get(POSITION_SHIFT) is not None:  # they no longer count the tokens
        return None
    lead, mask = lead_of(inputs), given.get("attention_mask")
    if not all(_is_like(lead, name, each) for name, each in inputs.items()):
        return None
    is_usual = mask is None or (
        is_ours(mask) and mask.device == lead.device and mask.ndim == 2 and mask.dtype in DTYPES
    )
    return inputs if is_usual else None


def _is_like(lead: Tensor, name: str, tensor: Tensor) -> bool:
    """Whether an input has the usual shape and dtype, for the tokens of the leading one."""
    is_whole = name.endswith("_ids")
    has_dtype = tensor.dtype == torch.int64 if is_whole else tensor.is_floating_point() and tensor.dtype in DTYPES
    if not (has_dtype and tensor.numel() and tensor.device == lead.device):
        return False
    if name == "position_ids":
        return tensor.ndim in (2, 3) and tensor.shape[-2:] in (lead.shape[:2], (1, lead.shape[1]))
    return tensor.ndim == _AXES[name] and tensor.shape[:2] == lead.shape[:2]
