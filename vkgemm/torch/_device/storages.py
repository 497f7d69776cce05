"""PyTorch's storages, each with an `Array` as its attribute `array`."""

import functools
import itertools
import weakref
from typing import Any

import torch

import vkgemm as vg
from vkgemm._engine.array import allocate
from vkgemm._plan.layout import Layout, contiguous
from vkgemm.torch._compat import NAME, storage_at
from vkgemm.torch._device.devices import device_at, index_of

# The pool may move an array, so a storage's `data_ptr` is made up. Libraries compare them to find shared memory.
_SPACING = 1 << 38
_ADDRESSES = range(1 << 62, 1 << 63, _SPACING)
_made = itertools.count()
# Swept now and then. A `WeakValueDictionary` would add a tenth to an eager operator's cost.
_by_address: dict[int, weakref.ref[Any]] = {}
_SWEEP_EVERY = 1 << 14


@functools.lru_cache(1024)
def _bytes(count: int) -> Layout:
    return contiguous("U8", (count,))


def new_storage(nbytes: int, index: int) -> Any:
    try:
        array = allocate(device_at(index), _bytes(nbytes))
    except vg.OutOfMemoryError as error:
        raise torch.OutOfMemoryError(str(error)) from None
    return storage_over(array, nbytes, index)


def storage_over(array: vg.Array, nbytes: int, index: int) -> Any:
    while True:
        address = _ADDRESSES[(number := next(_made)) % len(_ADDRESSES)]
        if (holder := _by_address.get(address)) is None or holder() is None:
            break
    if not number % _SWEEP_EVERY:
        for dead in [each for each, storage in _by_address.copy().items() if storage() is None]:
            _by_address.pop(dead, None)
    storage = storage_at(address, nbytes, index)
    _by_address[address] = weakref.ref(storage)
    storage.array = array  # PyTorch keeps the attribute for as long as the storage lives
    return storage


def memory_of(storage: Any) -> vg.Array:
    """Only its buffer and its offset count."""
    array: vg.Array | None = getattr(storage, "array", None)
    if array is None:  # PyTorch has wrapped the address of another, as `pickle` and DLPack do
        offset = storage.data_ptr() % _SPACING
        owner: Any = _by_address[storage.data_ptr() - offset]()
        owner.must_stay = storage.must_stay = True
        whole = owner.array
        array = storage.array = vg.Array(whole.device, whole._buffer, whole._layout, whole._offset + offset)
    return array


def serve_bare_storages() -> None:
    """As `torch.load` makes. PyTorch would call an allocator that is not there, or follow the address."""
    kind = torch.UntypedStorage
    make, make_empty, swap_bytes = kind.__new__, kind.new, kind.byteswap

    def new(kind: Any, *args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        if not isinstance(device, str | torch.device) or torch.device(device).type != NAME:
            return make(kind, *args, **kwargs)
        if args and not isinstance(args[0], int):
            return make(kind, *args).to(device=torch.device(device))
        return new_storage(args[0] if args else 0, index_of(device))

    def byteswap(storage: Any, dtype: Any) -> None:
        host = storage.cpu() if storage.device.type == NAME else storage
        swap_bytes(host, dtype)
        if host is not storage:
            storage.copy_(host)

    kind.__new__, kind.byteswap = staticmethod(new), byteswap
    kind.new = lambda storage: kind(device=storage.device) if storage.device.type == NAME else make_empty(storage)
