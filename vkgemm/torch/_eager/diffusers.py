"""diffusers' rope in two dispatches, where its own steps take eight and widen x to float32."""

from typing import cast

import torch
from torch import Tensor

from vkgemm.torch._compat import Kernel
from vkgemm.torch._device.tensors import as_array, is_ours
from vkgemm.torch._dispatch.dispatch_cache import can_bypass_autograd, run_cached
from vkgemm.torch._ops.complex import turn_pairs


def rope(theirs: Kernel, x: Tensor, tables: object, *args: object, **kwargs: object) -> object:
    axis = kwargs.get("sequence_dim", 2)
    is_usual = not args and kwargs.keys() <= {"sequence_dim"} and axis in (1, 2) and isinstance(tables, tuple)
    if is_usual and not torch.compiler.is_compiling() and is_ours(x) and x.ndim == 4 and x.numel():
        cos, sin = cast(tuple[Tensor, Tensor], tables)
        like = (x.shape[cast(int, axis)], x.shape[3] // 2 * 2), torch.float32, x.device
        fits = x.dtype in (torch.float32, torch.float16, torch.bfloat16) and x.shape[3] % 2 == 0
        if (
            fits
            and all((each.shape, each.dtype, each.device) == like for each in (cos, sin))
            and can_bypass_autograd((x, cos, sin))
        ):
            return run_cached(_turned, x, cos, sin, axis)
    return theirs(x, tables, *args, **kwargs)


def _turned(x: Tensor, cos: Tensor, sin: Tensor, axis: int) -> Tensor:
    result = torch.empty_like(x)
    cos, sin = (each[:, None] if axis == 1 else each for each in (cos, sin))
    turn_pairs(*((as_array(each[..., ::2]), as_array(each[..., 1::2])) for each in (result, x, cos, sin)))
    return result
