"""Frozen weights that stay in their own format on the device, and pass for an ordinary tensor of floats.

Products and lookups read them as they are, and autograd needs nothing more. Any other operator gets a decoded copy.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import SupportsIndex

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import vkgemm as vg
from vkgemm.torch._compat import NAME, Kernel, OpOverload, Wrapper, map_tree, operator
from vkgemm.torch._device.devices import device_at, index_of
from vkgemm.torch._device.errors import require, with_torch_errors
from vkgemm.torch._device.faults import checked
from vkgemm.torch._device.handles import accumulate_of, handle_of, handle_on, stowed_handle, stowed_of, weights_of
from vkgemm.torch._device.tensors import DTYPES, as_array, as_tensor, is_ours
from vkgemm.torch._dispatch.signatures import Args, Kwargs, Signature
from vkgemm.torch._fused.linear import linear, quantized_matmul
from vkgemm.torch._fused.operator import FusedOperator

READ_ONLY = "quantized weights are read-only. Train an adapter on top of them, or call a loaded model's dequantize()"
_Facts = tuple[str, tuple[int, ...], bool, torch.dtype]  # all of a `QuantizedTensor` but its handle


def _rows(ids: Tensor, handle: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    table = weights_of(handle)
    return as_tensor(vg.embedding(table, checked(as_array(ids), len(table)), out_dtype=DTYPES[dtype]))


def _fake_rows(ids: Tensor, handle: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    return ids.new_empty((*ids.shape, width), dtype=dtype)


def _decoded(handle: Tensor, size: Sequence[int], dtype: torch.dtype) -> Tensor:
    return as_tensor(weights_of(handle).astype(DTYPES[dtype]))


_look_up = FusedOperator(
    "quantized_rows(Tensor ids, Tensor handle, int width, ScalarType dtype) -> Tensor",
    _rows,
    _fake_rows,
)
_decode = FusedOperator(
    "decoded(Tensor handle, int[] size, ScalarType dtype) -> Tensor",
    _decoded,
    lambda handle, size, dtype: handle.new_empty(size, dtype=dtype),
)


class QuantizedTensor(Wrapper):
    handle: Tensor
    format: str
    stored_shape: tuple[int, ...]  # [..., n, k]
    is_transposed: bool  # whether this has its last two axes the other way round

    @staticmethod
    def wrapping(
        handle: Tensor, format: str, stored_shape: tuple[int, ...], is_transposed: bool, dtype: torch.dtype
    ) -> "QuantizedTensor":
        like = torch.empty(stored_shape, dtype=dtype, device="meta")
        tensor = QuantizedTensor.like(like.mT if is_transposed else like, handle.device)
        vars(tensor).update(handle=handle, format=format, stored_shape=stored_shape, is_transposed=is_transposed)
        return tensor

    @staticmethod
    def over(weights: vg.Array, dtype: torch.dtype, is_transposed: bool = False) -> "QuantizedTensor":
        return QuantizedTensor.wrapping(handle_of(weights), weights.format, weights.shape, is_transposed, dtype)

    def derived(self, weights: vg.Array, dtype: torch.dtype) -> "QuantizedTensor":
        """Over a part or a copy of its weights, which multiplies as it does."""
        handle = handle_of(weights, accumulate_of(self.handle))
        return self.wrapping(handle, weights.format, weights.shape, self.is_transposed, dtype)

    def changed(self, dtype: torch.dtype | None = None, flips: bool = False) -> "QuantizedTensor":
        """The same weights, for activations of another dtype, or with their last two axes swapped."""
        is_transposed = self.is_transposed != flips
        return self.wrapping(self.handle, self.format, self.stored_shape, is_transposed, dtype or self.dtype)

    @property
    def stored_bytes(self) -> int:
        return (stowed_of(self.handle) or weights_of(self.handle)).nbytes

    def with_handle(self, handle: Tensor, dtype: torch.dtype) -> "QuantizedTensor":
        return self.wrapping(handle, self.format, self.stored_shape, self.is_transposed, dtype)

    def decoded(self) -> Tensor:
        if self.is_cpu:
            return self.with_handle(handle_on(device_at(0), self.handle), self.dtype).decoded().cpu()
        dense = _decode(self.handle, self.stored_shape, self.dtype)
        return dense.mT if self.is_transposed else dense

    def __matmul__(self, other: Tensor | complex) -> Tensor:
        """PyTorch would expand the weights for a batch of matrices, and so decode them."""
        if self.ndim == 2 and isinstance(other, Tensor) and other.ndim > 2 and other.shape[-2] == self.shape[1]:
            return torch.nn.functional.linear(other.mT, self).mT
        return super().__matmul__(other)

    def numpy(self, *, force: bool = False) -> NDArray[np.generic]:
        """This and `tolist` are no operators, so nothing else would decode for them."""
        return self.decoded().numpy(force=force)

    def tolist(self) -> list[object]:
        return self.decoded().tolist()

    def data_ptr(self) -> int:
        """accelerate takes weights with one address for tied ones."""
        return self.handle.data_ptr() or id(self.handle)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        """PyTorch would take the other's sizes, and leave the weights as they were."""
        raise RuntimeError(READ_ONLY)

    def __tensor_flatten__(self) -> tuple[list[str], _Facts]:
        return ["handle"], (self.format, self.stored_shape, self.is_transposed, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: Mapping[str, Tensor], facts: _Facts, *_: object) -> "QuantizedTensor":
        return QuantizedTensor.wrapping(inner["handle"], *facts)

    def __deepcopy__(self, memo: object) -> Tensor:
        return torch.nn.Parameter(self, False) if isinstance(self, torch.nn.Parameter) else self.changed()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        reduced: tuple[object, ...] = self.decoded().cpu().__reduce_ex__(protocol)
        return reduced

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedTensor({self.format}, size={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if op in _KEPT and isinstance(args[_KEPT[op][0]], cls):
            with suppress(vg.UnsupportedError):
                return _KEPT[op][1](*args, **kwargs)
        if any(isinstance(each, cls) for each in Signature(op).written(args, kwargs)):
            raise RuntimeError(READ_ONLY)
        if op in _BROKEN_UP:  # only under `inference_mode`
            return op.decompose(*args, **kwargs)
        args, kwargs = map_tree(lambda each: each.decoded() if isinstance(each, cls) else each, (args, kwargs))
        return op(*args, **kwargs)


def _times(x: Tensor, w: QuantizedTensor, bias: Tensor | None = None, flips: bool = False) -> object:
    """`x @ w + bias`, or with `flips` that of w's transpose. Autograd has had its turn, so this calls `op`."""
    is_linear = w.is_transposed != flips
    *_, depth, columns = w.stored_shape[:: -1 if is_linear else 1]
    for each in (x, bias):
        is_plain = each is None or (is_ours(each) and not isinstance(each, QuantizedTensor))
        require(is_plain and (each is None or (each.dtype, each.device) == (w.dtype, w.device)), "its operands differ")
    fits = w.ndim == 2 and x.ndim and x.shape[-1] == depth and (bias is None or bias.shape == (columns,))
    require(fits, "its operands broadcast, or do not match")
    if is_linear:
        return linear.op(x, w.handle, bias, columns, w.format, dtype=x.dtype)
    y = quantized_matmul.op(x, w.handle, columns, w.format)
    return y if bias is None else y + bias


def _addmm(bias: Tensor, x: Tensor, w: QuantizedTensor, beta: float = 1, alpha: float = 1) -> object:
    require(beta == alpha == 1, "its terms are scaled")
    return _times(x, w, bias)


@with_torch_errors
def _to_copy(
    w: QuantizedTensor, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: object
) -> QuantizedTensor:
    """A parameter stays quantized on the CPU, where a model waits its turn. Whoever detaches one wants values."""
    dtype, device = dtype or w.dtype, device or w.device
    is_stowed = device.type == "cpu" and isinstance(w, torch.nn.Parameter)
    require((device.type == NAME or is_stowed) and dtype in DTYPES and dtype.is_floating_point, "it leaves our floats")
    if is_stowed:
        return w.with_handle(w.handle if w.is_cpu else stowed_handle(w.handle), dtype)
    stays = index_of(device) == w.device.index
    return w.with_handle(w.handle if stays else handle_on(device_at(index_of(device)), w.handle), dtype)


def _transposed(w: QuantizedTensor, one: int = 0, other: int = 1) -> QuantizedTensor:
    require({one % w.ndim, other % w.ndim} == {w.ndim - 2, w.ndim - 1}, "it swaps other axes than the last two")
    return w.changed(flips=True)


def _selected(w: QuantizedTensor, axis: int, index: int) -> QuantizedTensor:
    """One of the experts."""
    require(w.ndim > 2 and not axis and type(w.handle) is Tensor, "it picks no whole matrix, or is being traced")
    require(not w.is_cpu, "it is on the CPU")
    return w.derived(weights_of(w.handle)[index], w.dtype)


def _sliced(
    w: QuantizedTensor, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> QuantizedTensor:
    """Some rows, as when a loss goes through the output layer a part at a time."""
    is_rows = w.ndim == 2 and axis % 2 == w.is_transposed and step == 1 and len(range(w.stored_shape[0])[start:end])
    require(is_rows and type(w.handle) is Tensor and not w.is_cpu, "it picks no stored rows, or is being traced")
    return w.derived(weights_of(w.handle)[start:end], w.dtype)


def _embedding(w: QuantizedTensor, ids: Tensor, *_: object) -> Tensor:
    fits = w.ndim == 2 and not w.is_transposed and ids.device == w.device and ids.dtype in (torch.int32, torch.int64)
    require(fits and not w.is_cpu, "its ids do not pick stored rows")
    return _look_up(ids, w.handle, w.stored_shape[1], w.dtype)


# The place of the weights among each operator's arguments, and its way.
_KEPT: dict[OpOverload, tuple[int, Kernel]] = {
    **{operator(name): (0, lambda w, **_: w.changed()) for name in ("detach", "alias", "clone")},
    **{operator(name): (0, _transposed) for name in ("t", "transpose.int")},
    operator("_to_copy"): (0, _to_copy),
    operator("select.int"): (0, _selected),
    operator("slice.Tensor"): (0, _sliced),
    operator("embedding"): (0, _embedding),
    operator("mm"): (1, _times),
    operator("addmm"): (2, _addmm),
    operator("linear"): (1, lambda x, w, bias=None: _times(x, w, bias, flips=True)),
}
_BROKEN_UP = set(map(operator, ("matmul", "to.dtype", "to.device", "to.dtype_layout", "numpy_T", "mT")))
