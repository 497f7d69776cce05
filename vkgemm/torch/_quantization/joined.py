"""Memory that tensors share: with a user's `Array`s, or with their neighbours in a joined product."""

import itertools
import math
from typing import Any

import torch

import vkgemm as vg
from vkgemm._engine.services import may_replace
from vkgemm._ops.join_weights import joined_weights
from vkgemm.torch._device import tensors as _tensors
from vkgemm.torch._quantization.tensor import place_weights, weights_of


def as_array(tensor: Any) -> vg.Array:
    """The same memory as an `Array`. Autograd does not see what is written through it."""
    array = _tensors.as_array(tensor)
    tensor.untyped_storage().must_stay = True
    return array


def as_tensor(array: vg.Array) -> Any:
    """The same memory as a tensor."""
    tensor = _tensors.as_tensor(array)
    tensor.untyped_storage().must_stay = True
    return tensor


def side_by_side(parameters: list[Any]) -> Any:
    """Their `cat`, as a view. The first time, they move into one array, and PyTorch still sees a storage for each.

    None if they cannot move.
    """
    if not all(type(each) is torch.nn.Parameter and each.is_contiguous() and each.numel() for each in parameters):
        return None
    if not _are_neighbours(parameters) and not _move_together(parameters):
        return None
    first = parameters[0]
    shape = (sum(map(len, parameters)), *first.shape[1:])
    return _tensors.as_tensor(_tensors.array_from(first, shape, (math.prod(shape[1:]), 1)[: len(shape)]))


def weights_side_by_side(handles: list[Any]) -> vg.Array | None:
    """The same for the handles of quantized weights."""
    parts = list(map(weights_of, handles))
    if any(type(each) is not vg.Array for each in parts) or len({id(each) for each in parts}) < len(parts):
        return None
    are_apart = len({each._buffer for each in parts}) > 1
    if are_apart and not all(map(may_replace, parts)):
        return None
    try:
        whole = joined_weights(parts)
    except vg.OutOfMemoryError:
        return None
    if whole is not None and whole._buffer is not parts[0]._buffer:
        for handle, part, end in zip(handles, parts, itertools.accumulate(map(len, parts)), strict=True):
            place_weights(handle.untyped_storage(), whole[end - len(part) : end])
    return whole


def _are_neighbours(parameters: list[Any]) -> bool:
    arrays = [_tensors.as_array(each) for each in parameters]
    return all(a._buffer is b._buffer and a._offset + a.nbytes == b._offset for a, b in itertools.pairwise(arrays))


def _move_together(parameters: list[Any]) -> bool:
    storages = [each.untyped_storage() for each in parameters]
    for parameter, storage in zip(parameters, storages, strict=True):
        if hasattr(storage, "must_stay") or storage.nbytes() != parameter.nbytes or not may_replace(storage.array):
            return False
    if len(set(map(id, storages))) < len(storages):
        return False
    try:
        whole = vg.concat([_tensors.as_array(each) for each in parameters])
    except vg.OutOfMemoryError:
        return False
    for storage, part in zip(storages, _tensors.as_tensor(whole).split(list(map(len, parameters))), strict=True):
        storage.array, storage.must_stay = _tensors.as_array(part), True
    return True
