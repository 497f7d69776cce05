"""`torch.autocast("vk")`: products run in 16 bits, and what needs float32's range or digits runs in float32."""

from functools import partial
from typing import Any

import torch

from vkgemm.torch._compat import NAME, map_tree, operator, without_autocast
from vkgemm.torch._device.tensors import is_ours

NARROW = "linear matmul mm bmm mv addmm addmv baddbmm einsum conv1d conv2d conv3d convolution"
NARROW += " scaled_dot_product_attention"
WIDE = "softmax.int log_softmax.int layer_norm group_norm rms_norm cross_entropy_loss nll_loss mse_loss l1_loss kl_div"
WIDE += " binary_cross_entropy_with_logits smooth_l1_loss huber_loss cosine_similarity linalg_vector_norm logsumexp"
WIDE += " exp expm1 log log1p log2 log10 rsqrt reciprocal softplus pow.Tensor_Scalar pow.Tensor_Tensor"
WIDE += " sum sum.dim_IntList prod cumsum cumprod"

_casts, _others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")


def register_casts() -> None:
    _others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, is_wide in ((NARROW, False), (WIDE, True)):
        for name in names.split():
            _casts.impl(name, partial(_run_cast, operator(name), is_wide), "AutocastPrivateUse1")


def _run_cast(op: Any, is_wide: bool, /, *args: Any, **kwargs: Any) -> Any:
    dtype = torch.float32 if is_wide else torch.get_autocast_dtype(NAME)

    def cast(value: Any) -> Any:
        is_eligible = is_ours(value) and value.is_floating_point() and value.dtype != torch.float64
        return value.to(dtype) if is_eligible else value

    with without_autocast():
        return op(*map_tree(cast, args), **map_tree(cast, kwargs))
