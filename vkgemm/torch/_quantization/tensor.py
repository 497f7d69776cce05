"""Frozen weights that stay in their own format on the device, and pass for an ordinary tensor of floats.

Products and lookups read them as they are, and autograd needs nothing more. Any other operator gets a decoded copy.
"""

from contextlib import suppress
from typing import Any

import torch

import vkgemm as vg
from vkgemm._engine.split_array import SplitArray
from vkgemm.torch._compat import NAME, Kernel, Wrapper, map_tree, operator, storage_at
from vkgemm.torch._device.devices import device_at, index_holding, index_of
from vkgemm.torch._device.faults import checked
from vkgemm.torch._device.storages import storage_over
from vkgemm.torch._device.tensors import DTYPES, as_array, as_tensor, is_ours, tensor_over
from vkgemm.torch._dispatch.signatures import Signature
from vkgemm.torch._fused.operator import define_without_gradient

READ_ONLY = (
    "quantized weights are read-only. Train an adapter on top of them, or load the model with a dtype to change it"
)


def handle_of(weights: vg.Array) -> Any:
    """A plain tensor that carries the weights through operators, shortcuts and traced graphs."""
    index = index_holding(weights) or 0
    storage = storage_at(0, 1, index) if type(weights) is SplitArray else storage_over(weights, 1, index)
    place_weights(storage, weights)
    return tensor_over(storage, torch.uint8)


def place_weights(storage: Any, weights: vg.Array) -> None:
    storage.weights, storage.layout = weights, (type(weights), weights._layout)  # the second is for shortcuts' keys
    if hasattr(storage, "array"):
        storage.array = weights


def is_handle(value: Any) -> bool:
    return type(value) is torch.Tensor and hasattr(value.untyped_storage(), "weights")


def weights_of(handle: Any) -> vg.Array:
    weights: vg.Array = handle.untyped_storage().weights
    return weights


def _product(x: Any, handle: Any, bias: Any, columns: int, is_linear: bool, format: str) -> Any:
    x_array, weights, bias_array = as_array(x), weights_of(handle), None if bias is None else as_array(bias)
    if is_linear:
        return as_tensor(vg.linear(x_array, weights, bias_array))
    y = vg.matmul(x_array, weights, out_dtype=x_array.dtype)
    return as_tensor(y if bias is None else y + bias_array)


def _rows(ids: Any, handle: Any, width: int, dtype: Any) -> Any:
    table = weights_of(handle)
    return as_tensor(vg.embedding(table, checked(as_array(ids), len(table)), out_dtype=DTYPES[dtype]))


# `x @ weights.T` if it is linear, and otherwise `x @ weights`. The format tells the compiler which weights can join.
product = define_without_gradient(
    "quantized_product(Tensor x, Tensor handle, Tensor? bias, int columns, bool is_linear, str format) -> Tensor",
    _product,
    lambda x, handle, bias, columns, *_: x.new_empty((*x.shape[:-1], columns)),
)
_look_up = define_without_gradient(
    "quantized_rows(Tensor ids, Tensor handle, int width, ScalarType dtype) -> Tensor",
    _rows,
    lambda ids, handle, width, dtype: ids.new_empty((*ids.shape, width), dtype=dtype),
)
_decode = define_without_gradient(
    "decoded(Tensor handle, int[] size, ScalarType dtype) -> Tensor",
    lambda handle, size, dtype: as_tensor(weights_of(handle).astype(DTYPES[dtype])),
    lambda handle, size, dtype: handle.new_empty(size, dtype=dtype),
)


class QuantizedTensor(Wrapper):
    handle: Any
    format: str
    stored_shape: tuple[int, ...]  # [..., n, k]
    is_transposed: bool  # whether this has its last two axes the other way round

    @staticmethod
    def wrapping(handle: Any, format: str, stored_shape: tuple[int, ...], is_transposed: bool, dtype: Any) -> Any:
        like = torch.empty(stored_shape, dtype=dtype, device="meta")
        tensor = QuantizedTensor.like(like.mT if is_transposed else like, handle.device)
        vars(tensor).update(handle=handle, format=format, stored_shape=stored_shape, is_transposed=is_transposed)
        return tensor

    @staticmethod
    def over(weights: vg.Array, dtype: Any, is_transposed: bool = False) -> Any:
        return QuantizedTensor.wrapping(handle_of(weights), weights.format, weights.shape, is_transposed, dtype)

    def changed(self, dtype: Any = None, flips: bool = False) -> Any:
        is_transposed = self.is_transposed != flips
        return self.wrapping(self.handle, self.format, self.stored_shape, is_transposed, dtype or self.dtype)

    def decoded(self) -> Any:
        dense = _decode(self.handle, self.stored_shape, self.dtype)
        return dense.mT if self.is_transposed else dense

    def fits(self, x: Any, bias: Any, flips: bool) -> bool:
        *_, depth, columns = self.stored_shape[:: -1 if self.is_transposed != flips else 1]
        for each in [x] if bias is None else [x, bias]:
            if not is_ours(each) or each.dtype != self.dtype or type(each) is type(self):
                return False
        return bool(self.ndim == 2 and x.ndim and x.shape[-1] == depth and (bias is None or bias.shape == (columns,)))

    def times(self, x: Any, bias: Any = None, flips: bool = False) -> Any:
        """`x @ self + bias`, or with `flips` its transpose. NotImplemented for mistakes, which PyTorch then names."""
        if not self.fits(x, bias, flips):
            return NotImplemented
        is_linear = self.is_transposed != flips
        return product(x, self.handle, bias, self.stored_shape[-2 if is_linear else -1], is_linear, self.format)

    def data_ptr(self) -> int:
        """accelerate takes weights with one address for tied ones."""
        return self.handle.data_ptr() or id(self.handle)

    @property
    def data(self) -> Any:
        return self.detach()

    @data.setter
    def data(self, other: Any) -> None:
        """PyTorch would take the other's sizes, and leave the weights as they were."""
        if not isinstance(other, QuantizedTensor):
            raise RuntimeError(READ_ONLY)
        torch.Tensor.data.__set__(self, other)
        self.__dict__.update(vars(other))

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["handle"], (self.format, self.stored_shape, self.is_transposed, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Any], facts: Any, *_: Any) -> Any:
        return QuantizedTensor.wrapping(inner["handle"], *facts)

    def __deepcopy__(self, memo: Any) -> Any:
        return torch.nn.Parameter(self, False) if isinstance(self, torch.nn.Parameter) else self.changed()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.cpu().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"QuantizedTensor({self.format}, size={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in _KEPT and isinstance(args[_KEPT[op][0]], cls):
            with suppress(NotImplementedError):
                if (result := _KEPT[op][1](*args, **kwargs)) is not NotImplemented:
                    return result
        if any(isinstance(each, cls) for each in Signature(op).written(args, kwargs)):
            raise RuntimeError(READ_ONLY)
        if op in _BROKEN_UP:  # only under `inference_mode`
            return op.decompose(*args, **kwargs)
        args, kwargs = map_tree(lambda each: each.decoded() if isinstance(each, cls) else each, (args, kwargs))
        return op(*args, **kwargs)


def _to_copy(w: Any, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    if (device and device.type != NAME) or not (dtype or w.dtype).is_floating_point or dtype not in (None, *DTYPES):
        return NotImplemented
    if device is None or index_of(device) == w.device.index:
        return w.changed(dtype)
    return w.over(weights_of(w.handle).to_device(device_at(index_of(device))), dtype or w.dtype, w.is_transposed)


def _transposed(w: Any, one: int = 0, other: int = 1) -> Any:
    return w.changed(flips=True) if {one % w.ndim, other % w.ndim} == {w.ndim - 2, w.ndim - 1} else NotImplemented


def _selected(w: Any, axis: int, index: int) -> Any:
    """One of the experts."""
    if w.ndim < 3 or axis or type(w.handle) is not torch.Tensor:
        raise NotImplementedError
    return w.over(weights_of(w.handle)[index], w.dtype, w.is_transposed)


def _embedding(w: Any, ids: Any, *_: Any) -> Any:
    fits = w.ndim == 2 and not w.is_transposed and ids.device == w.device and ids.dtype in (torch.int32, torch.int64)
    return _look_up(ids, w.handle, w.stored_shape[1], w.dtype) if fits else NotImplemented


def _addmm(bias: Any, x: Any, w: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    return w.times(x, bias) if beta == alpha == 1 else NotImplemented


# The place of the weights among each operator's arguments, and its way.
_KEPT: dict[Any, tuple[int, Kernel]] = {
    **{operator(name): (0, lambda w, **_: w.changed()) for name in ("detach", "alias", "clone")},
    **{operator(name): (0, _transposed) for name in ("t", "transpose.int")},
    operator("_to_copy"): (0, _to_copy),
    operator("select.int"): (0, _selected),
    operator("embedding"): (0, _embedding),
    operator("mm"): (1, lambda x, w: w.times(x)),
    operator("addmm"): (2, _addmm),
    operator("linear"): (1, lambda x, w, bias=None: w.times(x, bias, flips=True)),
}
_BROKEN_UP = set(map(operator, ("matmul", "to.dtype", "to.device", "to.dtype_layout", "numpy_T", "mT")))
