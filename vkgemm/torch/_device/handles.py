"""A handle is a plain tensor of one byte that carries quantized weights through operators and traced graphs."""

from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._backend import SplitArray, Stowed, as_stored, column_order, layout_key
from vkgemm.torch._compat import storage_at
from vkgemm.torch._device.devices import index_holding
from vkgemm.torch._device.storages import storage_over
from vkgemm.torch._device.tensors import tensor_over


def handle_of(weights: vg.Array, accumulate: str = "float32") -> torch.Tensor:
    index = index_holding(weights) or 0
    storage = storage_at(0, 1, index) if type(weights) is SplitArray else storage_over(weights, 1, index)
    vars(storage)["accumulate"] = accumulate
    place_weights(storage, weights)
    return tensor_over(storage, torch.uint8)


def stowed_handle(handle: torch.Tensor) -> torch.Tensor:
    """One on the CPU, which holds the weights' bytes in the host's memory."""
    stowed = torch.zeros(1, dtype=torch.uint8, device="cpu")
    vars(stowed.untyped_storage()).update(stowed=Stowed(weights_of(handle)), accumulate=accumulate_of(handle))
    return stowed


def stowed_of(handle: torch.Tensor) -> Stowed | None:
    return vars(handle.untyped_storage()).get("stowed")


def handle_on(device: vg.Device, handle: torch.Tensor) -> torch.Tensor:
    stowed = stowed_of(handle)
    return handle_of(stowed.on(device) if stowed else weights_of(handle).to_device(device), accumulate_of(handle))


def place_weights(storage: torch.UntypedStorage, weights: vg.Array) -> None:
    notes = vars(storage)
    notes["weights"] = weights
    notes["layout"] = (layout_key(weights), notes["accumulate"])  # for the dispatch cache's keys
    if "array" in notes:
        notes["array"] = weights


def is_handle(value: object) -> bool:
    return type(value) is torch.Tensor and "weights" in vars(value.untyped_storage())


def weights_of(handle: torch.Tensor) -> vg.Array:
    weights: vg.Array = vars(handle.untyped_storage())["weights"]
    return weights


def accumulate_of(weights: torch.Tensor) -> str:
    """The `accumulate` of products with these weights, which may be dense."""
    return cast(str, vars(weights.untyped_storage()).get("accumulate", "float32"))


def allow_byte_products(handle: torch.Tensor) -> None:
    vars(handle.untyped_storage())["accumulate"] = "int32"
    place_weights(handle.untyped_storage(), weights_of(handle))


def column_order_of(handle: torch.Tensor) -> NDArray[np.int32] | None:
    """Which column each stored one is, for weights that keep them in another order. The first call reads it back."""
    notes = vars(handle.untyped_storage())
    if "order" not in notes:
        order = column_order(weights_of(handle))
        notes["order"] = None if order is None else order.numpy()
    found: NDArray[np.int32] | None = notes["order"]
    return found


def in_stored_order(handle: torch.Tensor) -> torch.Tensor:
    """The same weights, for an input whose columns have that order already."""
    return handle_of(as_stored(weights_of(handle)), accumulate_of(handle))
