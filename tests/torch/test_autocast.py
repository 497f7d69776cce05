"""Autocast follows the lists that PyTorch has for CUDA."""

import re

import pytest
import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from tests.support.beside_cpu import assert_close

CALLS = {
    "prelu": lambda h, f: functional.prelu(h, f[0]),
    "addbmm": lambda h, f: torch.addbmm(f, h[None], f[None]),
    "addr": lambda h, f: torch.addr(f, h[0], f[1]),
    "conv_transpose1d": lambda h, f: functional.conv_transpose1d(h[None], f[..., None]),
    "multi_dot": lambda h, f: torch.linalg.multi_dot([h, f, h]),
    "lstm_cell": lambda h, f: torch.lstm_cell(h, (f, f), f.repeat(4, 1), f.repeat(4, 1)),
    "cdist": lambda h, f: torch.cdist(h, f),
    "dist": lambda h, f: torch.dist(h, f),
    "pow of a number": lambda h, f: 2**h,
    "interpolate": lambda h, f: functional.interpolate(h[None], scale_factor=2),
    "scatter_add": lambda h, f: h.scatter_add(0, torch.zeros_like(f, dtype=torch.int64), f),
    "tensordot": lambda h, f: torch.tensordot(h, f),
    "tensordot of one dtype": lambda h, f: torch.tensordot(h, h),
    "dot": lambda h, f: torch.dot(h[0], f[0]),
    "bilinear": lambda h, f: functional.bilinear(h, f, f[None]),
    "index_put": lambda h, f: h.index_put((torch.arange(2, device=h.device),), f[:2]),
}


def test_every_operator_that_cuda_casts_is_cast():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    names = [each for each in torch._C._dispatch_get_all_op_names() if each.startswith("aten::")]
    missing = {
        each for each in names if has_kernel(each, "AutocastCUDA") and not has_kernel(each, "AutocastPrivateUse1")
    }
    # Only CUDA calls the first three. The others take the named tensors of older versions, which the device refuses.
    assert [each for each in missing if not re.search("cudnn|miopen|flash|[Dd]imname|names_", each)] == []


@pytest.mark.falls_back
@pytest.mark.filterwarnings("ignore:vkgemm. .* ran on the CPU")
@pytest.mark.parametrize("name", CALLS)
def test_mixed_dtypes_give_cudas_dtype_and_the_cpus_values(name):
    half, full = torch.rand(4, 4).half(), torch.rand(4, 4)
    with torch.autocast("vk", torch.float16):
        found = tree_leaves(CALLS[name](half.to("vk"), full.to("vk")))
    expected = tree_leaves(CALLS[name](half.float(), full))
    assert_close([each.float() for each in found], expected, rtol=4e-3, atol=4e-3)
    narrow = {"prelu", "addbmm", "addr", "conv_transpose1d", "multi_dot", "lstm_cell", "tensordot of one dtype"}
    assert {each.dtype for each in found} == {torch.float16 if name in narrow else torch.float32}
