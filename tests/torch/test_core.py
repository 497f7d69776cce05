"""The core's own functions, where their input or their oracle is PyTorch on the CPU."""

import ml_dtypes
import pytest
import torch

import vkgemm as vg
from tests.ops.test_training import GRADIENTS, OPTIONS, START, trained
from tests.support.views import assert_same
from vkgemm._oracle.reference import row_error


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_tensors_that_numpy_cannot_hold_are_read(name):
    tensor = torch.tensor([[1.0, -2.5, 0.25], [3.0, 0.0, -96.0]]).to(getattr(torch, name))
    for view in (tensor, tensor.T, tensor[:, ::2]):
        assert_same(vg.asarray(view), view.float().numpy().astype(getattr(ml_dtypes, name)))


def test_ten_steps_of_adamw_match_pytorch(device):
    params = torch.tensor(START, requires_grad=True)
    optimizer = torch.optim.AdamW([params], **OPTIONS)
    for grads in GRADIENTS:
        params.grad = torch.tensor(grads)
        optimizer.step()
    theirs = params.detach(), optimizer.state[params]["exp_avg"], optimizer.state[params]["exp_avg_sq"]
    for actual, expected in zip(trained(device), theirs, strict=True):
        assert row_error(actual.numpy(), expected.numpy()) < 1e-6
