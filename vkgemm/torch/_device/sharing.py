"""Memory that a tensor shares with a user's `Array`."""

import torch

import vkgemm as vg
from vkgemm.torch._device import tensors


def as_array(tensor: torch.Tensor) -> vg.Array:
    """The same memory as an `Array`. Autograd does not see what is written through it."""
    array = tensors.as_array(tensor)
    vars(tensor.untyped_storage())["must_stay"] = True
    return array


def as_tensor(array: vg.Array) -> torch.Tensor:
    """The same memory as a tensor."""
    tensor = tensors.as_tensor(array)
    vars(tensor.untyped_storage())["must_stay"] = True
    return tensor
