"""peft's LoRA on a linear layer, as two more products and nothing else."""

from typing import cast

import torch
from torch import Tensor
from torch.nn import Identity, Linear, Module, Parameter

import vkgemm as vg
from vkgemm.torch._compat import NAME, Lora, is_bare, plain_lora_of
from vkgemm.torch._device.errors import require
from vkgemm.torch._device.tensors import require_computable
from vkgemm.torch._dispatch.dispatch_cache import is_unwatched
from vkgemm.torch._fused.linear import linear
from vkgemm.torch._fused.lora import lora
from vkgemm.torch._quantization.tensor import QuantizedTensor


def adapted(layer: Module, /, *args: Tensor, **kwargs: object) -> Tensor:
    if len(args) != 1 or kwargs or not (found := plain_lora_of(layer)):
        raise vg.UnsupportedError("it is no call of one usual adapter")
    are_plain = all(type(each) is Linear and is_bare(each) and each.bias is None for each in (found.a, found.b))
    require(are_plain, "its products have been replaced, or have a hook or a bias")
    x, a, b = args[0], cast(Tensor, found.a.weight), cast(Tensor, found.b.weight)
    require_computable(x, a, b)
    require(x.is_floating_point() and x.shape[-1:] == a.shape[1:] and x.device == a.device, "its operands do not match")
    if is_unwatched((x, a, b)):
        return _fused(found, x, a, b)
    require(not torch.is_grad_enabled() and type(a) is type(b) is Parameter, "it must be seen in steps")
    # A recording joins each product with its neighbours, and scales the weights only once.
    y: Tensor = found.base(x)
    low = linear.op(found.dropout(x).reshape(-1, x.shape[-1]), a, None, dtype=torch.float32)
    scaled = b if found.scale == 1 else b.float() * found.scale
    is_rounded = isinstance(getattr(found.base, "weight", None), QuantizedTensor)  # its own product is in float16 too
    change = cast(Tensor, linear.op(low, scaled.half() if is_rounded else scaled, None, dtype=y.dtype))
    return change.view(y.shape) + y


def _fused(found: Lora, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    base = found.base
    require(type(base) is Linear and is_bare(base), "its base is no plain linear layer")
    weight, bias, format = cast(Tensor, base.weight), cast(Tensor | None, base.bias), None
    require(not (weight.requires_grad or (bias is not None and bias.requires_grad)), "its base is trained too")
    if torch.is_autocast_enabled(NAME):
        x = x.to(torch.get_autocast_dtype(NAME))
    else:
        require(x.dtype == weight.dtype, "its operands differ in dtype")
    if type(weight) is QuantizedTensor and not weight.is_transposed:
        format, weight = weight.format, weight.handle
    require(is_unwatched((weight, bias)) and weight.device == x.device, "its weights are of another kind, or elsewhere")
    dropped = None if type(found.dropout) is Identity and is_bare(found.dropout) else found.dropout(x)
    return lora(x, None if dropped is x else dropped, a, b, weight, bias, float(found.scale), format)[0]
