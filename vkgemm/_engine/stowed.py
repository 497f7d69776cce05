"""Weights that have left their device, as the bytes that it stored. They come back with no decoding or packing."""

import weakref

from vkgemm._engine.array import Array, allocate, asarray, stored_bytes
from vkgemm._engine.device import Device
from vkgemm._engine.split_array import SplitArray
from vkgemm._plan.layout import Layout, contiguous
from vkgemm._runtime.blocks import Buffer


class _Bytes:
    """All of one buffer. Views of joined weights share it, here and when they are back."""

    def __init__(self, weights: Array) -> None:
        whole = contiguous("U8", (stored_bytes(weights._layout),))
        self._data = Array(weights._device, weights._buffer, whole, weights._offset).numpy()
        self._uploaded = weakref.WeakValueDictionary[Device, Buffer]()

    def on(self, device: Device, layout: Layout) -> Array:
        if (buffer := self._uploaded.get(device)) is None:
            array = allocate(device, layout)
            array._write(self._data)
            buffer = self._uploaded[device] = array._buffer
        return Array(device, buffer, layout)


_by_place = weakref.WeakValueDictionary[tuple[int, int], _Bytes]()


class Stowed:
    def __init__(self, weights: Array) -> None:
        self._layout = weights._layout._replace(in_host=False)
        self._parts, self._bytes, self._dense = dict[int, Stowed](), None, None
        if not self._layout.quantized:
            self._dense = weights.numpy()
        elif isinstance(weights, SplitArray):
            self._parts = {first: Stowed(part) for first, part in weights.parts.items()}
        else:
            place = (weights._buffer.serial, weights._offset)
            self._bytes = _by_place[place] = _by_place.get(place) or _Bytes(weights)

    @property
    def nbytes(self) -> int:
        return self._layout.nbytes

    def on(self, device: Device) -> Array:
        if self._parts:
            return SplitArray.of(device, self._layout, {first: part.on(device) for first, part in self._parts.items()})
        return self._bytes.on(device, self._layout) if self._bytes else asarray(self._dense, device=device)
