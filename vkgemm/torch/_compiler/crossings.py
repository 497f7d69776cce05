"""Copies from one device to another, in a recording of a model that is spread over several."""

import torch
from torch import Tensor
from torch.fx import Graph, Node

from vkgemm._backend import hand_over
from vkgemm.torch._compiler.graphs import CAST, calls_of, insert, operand, tensor_of
from vkgemm.torch._device.devices import device_at, index_of
from vkgemm.torch._device.tensors import as_array, as_tensor, is_ours


def _cross(x: Tensor, device: torch.device, dtype: torch.dtype, order: list[int]) -> Tensor:
    """`order` is that of the result's axes in memory, which later views count on."""
    moved = as_tensor(hand_over(as_array(x.to(dtype).permute(order).contiguous()), device_at(index_of(device))))
    return moved.permute(sorted(range(len(order)), key=order.__getitem__))


def share_crossings(graph: Graph) -> None:
    """accelerate brings rope's tables across for each layer anew. Here each value crosses once."""
    found: dict[tuple[object, ...], Node] = {}
    for node in calls_of(graph, CAST):
        source, result = operand(node), tensor_of(node)
        if is_ours(result) and is_ours(tensor_of(source)) and result.device != tensor_of(source).device:
            key = source, result.device, result.dtype
            if key not in found:
                found[key] = insert(node, result, _cross, *key, list(result.dim_order()))
            node.replace_all_uses_with(found[key])
            graph.erase_node(node)
