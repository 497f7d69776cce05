"""peft's LoRA on a linear layer, as two more products and nothing else."""

from typing import cast

import torch
from torch import Tensor
from torch.nn import Linear, Module

import vkgemm as vg
from vkgemm.torch._compat import is_bare, plain_lora_of
from vkgemm.torch._device.errors import require
from vkgemm.torch._device.tensors import require_computable
from vkgemm.torch._dispatch.dispatch_cache import is_unwatched
from vkgemm.torch._fused.linear import linear
from vkgemm.torch._fused.lora import lora


def adapted(layer: Module, /, *args: Tensor, **kwargs: object) -> Tensor:
    if len(args) != 1 or kwargs or not (found := plain_lora_of(layer)):
        raise vg.UnsupportedError("it is no call of one usual adapter")
    are_plain = all(type(each) is Linear and is_bare(each) and each.bias is None for each in (found.a, found.b))
    require(are_plain, "its products have been replaced, or have a hook or a bias")
    x, a, b = args[0], cast(Tensor, found.a.weight), cast(Tensor, found.b.weight)
    require_computable(x, a, b)
    is_plain = is_unwatched((x, a, b))
    is_recorded = not torch.is_grad_enabled() and type(a) is type(b) is torch.nn.Parameter
    require(x.is_floating_point() and x.device == a.device and (is_plain or is_recorded), "it must be seen in steps")
    y: Tensor = found.base(x)
    x = found.dropout(x)
    if is_plain:
        return lora(y, x, a, b, float(found.scale))[0]
    # A recording joins each product with its neighbours, and scales the weights only once.
    low = linear.op(x.reshape(-1, x.shape[-1]), a, None, dtype=torch.float32)
    change = cast(Tensor, linear.op(low, b if found.scale == 1 else b.float() * found.scale, None, dtype=y.dtype))
    return change.view(y.shape) + y
