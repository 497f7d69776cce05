"""`vkgemm::joined_linear`: the products of one input with several weights, which move into one array for it."""

import itertools
import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

import vkgemm as vg
from vkgemm._backend import joined_weights, may_replace, share_buffer, start_of
from vkgemm.torch._device.handles import accumulate_of, is_handle, place_weights, weights_of
from vkgemm.torch._device.storages import memory_of
from vkgemm.torch._device.tensors import array_from, as_array, as_tensor, optional_array
from vkgemm.torch._fused.operator import FusedOperator


def _joined_linear(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    columns: Sequence[int],
    dtype: torch.dtype,
    gate: Tensor | None = None,
    norm: Tensor | None = None,
    eps: float = 0.0,
    gate_activation: str = "silu",
) -> Tensor:
    """x `[m, k]` times weights `[n, k]`, or handles, with each one's n in `columns`. The results lie side by side."""
    are_quantized = is_handle(weights[0])
    whole = _weights_side_by_side(weights) if are_quantized else _side_by_side(weights)
    bias = _side_by_side(biases) if biases else None
    y = x.new_empty((len(x), sum(columns)), dtype=dtype)
    product = partial(
        vg.linear,
        as_array(x),
        gate=optional_array(gate),
        norm=optional_array(norm),
        norm_eps=eps,
        gate_activation=gate_activation,
        accumulate="int32" if all(accumulate_of(each) == "int32" for each in weights) else "float32",
    )
    if whole is not None and (bias is not None or not biases):
        product(whole, bias, out=as_array(y))
        return y
    for each, own_bias, out in itertools.zip_longest(weights, biases, y.split(list(columns), 1)):
        product(weights_of(each) if are_quantized else as_array(each), optional_array(own_bias), out=as_array(out))
    return y


joined_linear = FusedOperator(
    "joined_linear(Tensor x, Tensor[] weights, Tensor[] biases, SymInt[] columns, ScalarType dtype, Tensor? gate=None,"
    ' Tensor? norm=None, float eps=0., str gate_activation="silu") -> Tensor',
    _joined_linear,
    lambda x, weights, biases, columns, dtype, *_: x.new_empty((x.shape[0], sum(columns)), dtype=dtype),
)


def _side_by_side(parameters: Sequence[Tensor]) -> vg.Array | None:
    """The parameters' `cat`, as a view, or None if they cannot move.

    The first time, they move into one array, and PyTorch still sees a storage for each.
    """
    if not all(type(each) is torch.nn.Parameter and each.is_contiguous() and each.numel() for each in parameters):
        return None
    if not _are_neighbours(parameters) and not _move_together(parameters):
        return None
    shape = (sum(map(len, parameters)), *parameters[0].shape[1:])
    return array_from(parameters[0], shape, (math.prod(shape[1:]), 1)[: len(shape)])


def _weights_side_by_side(handles: Sequence[Tensor]) -> vg.Array | None:
    """The same for the handles of quantized weights."""
    parts = list(map(weights_of, handles))
    if any(type(each) is not vg.Array for each in parts) or len({id(each) for each in parts}) < len(parts):
        return None
    are_apart = not all(share_buffer(each, parts[0]) for each in parts)
    if are_apart and not all(map(may_replace, parts)):
        return None
    try:
        whole = joined_weights(parts)
    except vg.OutOfMemoryError:
        return None
    if whole is not None and not share_buffer(whole, parts[0]):
        for handle, part, end in zip(handles, parts, itertools.accumulate(map(len, parts)), strict=True):
            place_weights(handle.untyped_storage(), whole[end - len(part) : end])
    return whole


def _are_neighbours(parameters: Sequence[Tensor]) -> bool:
    pairs = itertools.pairwise(map(as_array, parameters))
    return all(share_buffer(a, b) and start_of(a)[1] + a.nbytes == start_of(b)[1] for a, b in pairs)


def _move_together(parameters: Sequence[Tensor]) -> bool:
    storages = [each.untyped_storage() for each in parameters]
    for parameter, storage in zip(parameters, storages, strict=True):
        if "must_stay" in vars(storage) or storage.nbytes() != parameter.nbytes or not may_replace(memory_of(storage)):
            return False
    if len(set(map(id, storages))) < len(storages):
        return False
    try:
        whole = vg.concat([as_array(each) for each in parameters])
    except vg.OutOfMemoryError:
        return False
    for storage, part in zip(storages, as_tensor(whole).split(list(map(len, parameters))), strict=True):
        vars(storage).update(array=as_array(part), must_stay=True)
    return True
