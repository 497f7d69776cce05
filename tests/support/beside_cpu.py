"""Runs a function on "vk" and on the CPU, which is the oracle."""

import torch
from torch.utils._pytree import tree_map

FLOAT32 = {"rtol": 1e-4, "atol": 1e-5}


def moved(values, device="vk"):
    return tree_map(
        lambda x: x.detach().to(device, copy=True).requires_grad_(x.requires_grad) if torch.is_tensor(x) else x, values
    )


def assert_close(found, expected, **tolerances):
    torch.testing.assert_close(found, expected, check_device=False, equal_nan=True, **(tolerances or FLOAT32))


def assert_like_cpu(function, *args, **tolerances):
    """The arguments are compared too, since it may write them."""
    ours, theirs = moved(args), moved(args, "cpu")
    assert_close((function(*ours), ours), (function(*theirs), theirs), **tolerances)


def with_gradients(function):
    def both(*args):
        y = function(*args)
        weights = torch.arange(y.numel()).view(y.shape).cos().to(y)
        return y, torch.autograd.grad(y, [x for x in args if torch.is_tensor(x) and x.requires_grad], weights)

    return both


def learnable(*shape):
    return torch.randn(shape, requires_grad=True)
