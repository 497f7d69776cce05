"""Latent attention. transformers expands all the cached keys at each step. A recorded step leaves them compressed."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.nn import Module

from vkgemm.torch._compat import is_lora_linear, plain_lora_of
from vkgemm.torch._device.errors import require
from vkgemm.torch._eager.layers import is_as_written
from vkgemm.transformers._compat.layers import LatentAttention, is_latent_attention
from vkgemm.transformers._state.recorded import PendingKV


def latent_layers(model: Module) -> dict[int, Module]:
    """By their places in the cache."""
    return {cast(LatentAttention, each).layer_idx: each for each in model.modules() if is_latent_attention(each)}


@contextmanager
def left_compressed(layers: dict[int, Module]) -> Iterator[None]:
    try:
        for each in layers.values():
            vars(each)["expand_kv"] = partial(_expand, each)
        yield
    finally:
        for each in layers.values():
            vars(each).pop("expand_kv", None)


def _expand(module: Module, latent: Tensor, turned: Tensor) -> tuple[Tensor, Tensor]:
    if isinstance(latent, PendingKV):
        return latent, turned
    return cast(type[LatentAttention], type(module)).expand_kv(cast(LatentAttention, module), latent, turned)


def _weights_of(expansion: Module) -> Tensor:
    """With any LoRA added in, which a recording does only once."""
    if is_lora_linear(expansion) and is_as_written(expansion) and (lora := plain_lora_of(expansion)):
        base, a, b = map(_weights_of, (lora.base, lora.a, lora.b))
        return (base + b @ a * lora.scale).to(base.dtype)
    is_bare = type(expansion) is torch.nn.Linear and expansion.bias is None and is_as_written(expansion)
    require(is_bare, "the layer that expands its compressed keys has an unusual adapter, a hook or a bias")
    weight = cast(Tensor, expansion.weight)
    return weight if type(weight) is torch.nn.Parameter else weight.clone()


def attend_to_latent(module: Module, q: Tensor, pending: PendingKV, scale: float) -> Tensor:
    """q is `[b, heads, tokens, d]`, and the result `[b, tokens, heads, dv]`."""
    layer = cast(LatentAttention, module)
    plain = layer.qk_nope_head_dim
    weights = _weights_of(layer.kv_b_proj).view(q.shape[1], plain + layer.v_head_dim, -1)
    by_head = (weights[:, :plain].mT.contiguous(), weights[:, plain:])
    return pending.attend_latent((q[..., :plain], q[..., plain:]), by_head, scale).permute(1, 2, 0, 3)
