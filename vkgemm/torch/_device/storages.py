"""PyTorch's storages. Each has notes in its `vars`, which PyTorch keeps for as long as the storage lives.

| Note | Holds |
|---|---|
| `array` | Its memory, of which only the buffer and the offset count |
| `must_stay` | That someone else holds its address, so that it may not move into a joined array |
| `unread` | The checks whose faults may have gone into it (faults.py) |
| `weights`, `layout` | The quantized weights that it carries (handles.py) |
"""

import itertools
import weakref

import torch

import vkgemm as vg
from vkgemm._backend import allocate_bytes, strided_view
from vkgemm.torch._compat import storage_at
from vkgemm.torch._device.devices import device_at
from vkgemm.torch._device.errors import with_torch_errors
from vkgemm.torch._device.faults import inherit_checks, this_thread

# The pool may move an array, so a storage's `data_ptr` is made up. Libraries compare them to find shared memory.
_SPACING = 1 << 38
_ADDRESSES = range(1 << 62, 1 << 63, _SPACING)
_made = itertools.count()
# Swept now and then. A `WeakValueDictionary` would add a tenth to an eager operator's cost.
_by_address: dict[int, weakref.ref[torch.UntypedStorage]] = {}
_SWEEP_EVERY = 1 << 14


@with_torch_errors
def new_storage(nbytes: int, index: int) -> torch.UntypedStorage:
    return storage_over(allocate_bytes(device_at(index), nbytes), nbytes, index)


def storage_over(array: vg.Array, nbytes: int, index: int) -> torch.UntypedStorage:
    while True:
        address = _ADDRESSES[(number := next(_made)) % len(_ADDRESSES)]
        if (holder := _by_address.get(address)) is None or holder() is None:
            break
    if not number % _SWEEP_EVERY:
        for dead in [each for each, storage in _by_address.copy().items() if storage() is None]:
            _by_address.pop(dead, None)
    storage = storage_at(address, nbytes, index)
    _by_address[address] = weakref.ref(storage)
    storage.__dict__ = {"array": array, "unread": this_thread.unread}
    return storage


def memory_of(storage: torch.UntypedStorage) -> vg.Array:
    """A storage's array, for this thread to use."""
    notes = vars(storage)
    if "array" not in notes:  # PyTorch has wrapped the address of another, as `pickle` and DLPack do
        offset = storage.data_ptr() % _SPACING
        owners = vars(_by_address[storage.data_ptr() - offset]())
        owners["must_stay"] = notes["must_stay"] = True
        notes["array"] = strided_view(owners["array"], offset, "U8", (storage.nbytes(),), (1,))
        notes["unread"] = owners.get("unread")
    inherit_checks(notes)
    array: vg.Array = notes["array"]
    return array
