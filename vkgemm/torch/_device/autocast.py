"""`torch.autocast("vk")`, with CUDA's rules: products run in 16 bits, and what needs float32 runs in float32."""

from collections.abc import Callable
from functools import partial
from typing import TypeGuard

import torch

from vkgemm.torch._compat import NAME, OpOverload, leaves, map_tree, operator, without_autocast
from vkgemm.torch._device.tensors import is_ours

NARROW = """
    linear matmul mm bmm mv addmm addmv addr addbmm baddbmm einsum chain_matmul linalg_multi_dot linalg_vecdot prelu
    conv1d conv2d conv3d conv_tbc convolution _convolution _convolution.deprecated
    conv_transpose1d conv_transpose2d.input conv_transpose3d.input
    lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell _thnn_fused_lstm_cell _thnn_fused_gru_cell
    scaled_dot_product_attention
"""
WIDE = """
    acos asin cosh sinh tan erfinv exp expm1 log log1p log2 log10 rsqrt reciprocal softplus
    pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar
    sum sum.dim_IntList prod prod.dim_int cumsum cumprod logsumexp softmax.int log_softmax.int
    layer_norm native_layer_norm group_norm rms_norm renorm cosine_similarity dist pdist cdist
    norm.Scalar norm.ScalarOpt_dim frobenius_norm.dim nuclear_norm nuclear_norm.dim
    linalg_vector_norm linalg_matrix_norm linalg_matrix_norm.str_ord
    cross_entropy_loss nll_loss nll_loss2d poisson_nll_loss kl_div mse_loss l1_loss smooth_l1_loss huber_loss
    binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss hinge_embedding_loss
    margin_ranking_loss multi_margin_loss multilabel_margin_loss soft_margin_loss triplet_margin_loss
    upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa
"""
WIDE += "linalg_matrix_sqrth" if hasattr(torch.ops.aten, "linalg_matrix_sqrth") else ""  # from PyTorch 2.14
# These need operands of one dtype, and take the widest. The last is on the CPU's list only.
WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add index_copy"

_casts, _others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")


def register_casts() -> None:
    _others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    rules = {NARROW: lambda _: torch.get_autocast_dtype(NAME), WIDE: lambda _: torch.float32, WIDEST: _widest}
    for names, rule in rules.items():
        for name in names.split():
            _casts.impl(name, partial(_run_cast, operator(name), rule), "AutocastPrivateUse1")


def _is_eligible(value: object) -> TypeGuard[torch.Tensor]:
    return is_ours(value) and value.is_floating_point() and value.dtype != torch.float64


def _widest(operands: object) -> torch.dtype:
    dtypes = {each.dtype for each in leaves(operands) if _is_eligible(each)}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32


def _run_cast(op: OpOverload, rule: Callable[[object], torch.dtype], /, *args: object, **kwargs: object) -> object:
    dtype = rule((args, kwargs))
    with without_autocast():
        args, kwargs = map_tree(lambda each: each.to(dtype) if _is_eligible(each) else each, (args, kwargs))
        return op(*args, **kwargs)
