import os

import pytest

os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")  # or `Trainer` would move its batches there
pytest.importorskip("torch", reason="PyTorch is not installed: run scripts/test-torch")

import torch

import vkgemm.torch


@pytest.fixture(autouse=True)
def no_fallbacks(request, device):
    """Nothing may run on the CPU unless the test says so. `device` fills new memory with NaN."""
    before = vkgemm.torch.fallbacks()
    torch.manual_seed(0)
    yield
    if not request.node.get_closest_marker("falls_back"):
        assert vkgemm.torch.fallbacks() == before
