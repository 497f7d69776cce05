"""Llama 4's and DeepSeek V2's ropes in real numbers. Their own multiply complex ones, which the device lacks."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from transformers.modeling_rope_utils import dynamic_rope_update
from transformers.models.deepseek_v2 import modeling_deepseek_v2
from transformers.models.llama4 import modeling_llama4

_Apply = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class _CosinesAndSines:
    inv_freq: torch.nn.Buffer
    attention_scaling: float

    @dynamic_rope_update  # type: ignore[untyped-decorator]
    def forward(self, x: Tensor, position_ids: Tensor) -> Tensor:
        """`[b, tokens, pairs, 2]`."""
        angles = position_ids[..., None].float() * self.inv_freq.to(x.device, torch.float32)
        return torch.stack([angles.cos(), angles.sin()], -1) * self.attention_scaling


class Llama4RealRotaryEmbedding(_CosinesAndSines, modeling_llama4.Llama4TextRotaryEmbedding):
    pass


class DeepseekV2RealRotaryEmbedding(_CosinesAndSines, modeling_deepseek_v2.DeepseekV2RotaryEmbedding):
    pass


_REAL: dict[type, type] = {
    modeling_llama4.Llama4TextRotaryEmbedding: Llama4RealRotaryEmbedding,
    modeling_deepseek_v2.DeepseekV2RotaryEmbedding: DeepseekV2RealRotaryEmbedding,
}


def use_real_ropes(model: torch.nn.Module) -> None:
    for module in model.modules():
        if type(module) in _REAL:
            module.__class__ = _REAL[type(module)]


def _apply(usual: _Apply, head_axis: int, xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> tuple[Tensor, Tensor]:
    """Other models in the process still have complex tables, and get the usual function."""
    if freqs_cis.is_complex():
        return usual(xq, xk, freqs_cis)
    cos, sin = freqs_cis.unsqueeze(head_axis).unbind(-1)

    def turned(x: Tensor) -> Tensor:
        even, odd = x.float().unflatten(-1, (-1, 2)).unbind(-1)
        return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2).to(x.dtype)

    return turned(xq), turned(xk)


for _module, _head_axis in (modeling_llama4, 2), (modeling_deepseek_v2, 1):
    vars(_module)["apply_rotary_emb"] = partial(_apply, _module.apply_rotary_emb, _head_axis)
