"""A layer of transformers' `DynamicCache` whose tokens may be in slots. Whoever reads its tensors gets them back."""

from typing import Any

from transformers import DynamicCache, DynamicLayer
from transformers.cache_utils import DynamicSlidingWindowLayer

from vkgemm.torch._device.tensors import DTYPES, as_array, as_tensor
from vkgemm.transformers._state.slots import Slots, Unrecordable


def new_cache(model: Any) -> Any:
    return DynamicCache(config=model.config)


class Lease:
    """One cache's use of some slots. When it ends they serve the next, and so do their graphs."""

    def __init__(self, slots: Slots, spare: list[Slots], dtype: Any) -> None:
        self.slots, self.spare, self.dtype = slots, spare, dtype

    def __del__(self) -> None:
        self.spare[:] = [self.slots]


def _tensor_property(name: str) -> property:
    def read(layer: "SlotLayer") -> Any:
        layer.leave_slots()
        return layer.__dict__[name]

    def write(layer: "SlotLayer", value: Any) -> None:
        layer.leave_slots()
        layer.__dict__[name] = value

    return property(read, write)


class SlotLayer(DynamicLayer):  # type: ignore[misc]
    keys, values = _tensor_property("keys"), _tensor_property("values")
    lease: Lease | None = None
    length = 0  # in the slots

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index

    def enter_slots(self, lease: Lease, format: str) -> None:
        """They must be empty."""
        if length := self.get_seq_length():
            keys, values = as_array(self.keys), as_array(self.values)
            if keys.shape != values.shape:
                raise Unrecordable("its keys and values differ in size")
            lease.slots.of_layer(self.index, keys, format).append(keys, values)
        self.__dict__.update(lease=lease, length=length, keys=None, values=None, is_initialized=True)

    def leave_slots(self) -> None:
        if self.lease and self.length:
            stored, dtype = self.lease.slots.layers[self.index], DTYPES[self.lease.dtype]
            keys, values = (as_tensor(each[:, :, : self.length].astype(dtype)) for each in (stored.k, stored.v))
            self.__dict__.update(lease=None, keys=keys, values=values, device=keys.device)
        elif self.lease:
            self.__dict__.update(lease=None, is_initialized=False)

    def update(self, *args: Any, **kwargs: Any) -> Any:
        self.leave_slots()
        return super().update(*args, **kwargs)

    def get_seq_length(self) -> int:
        return self.length if self.lease else super().get_seq_length()

    def crop(self, tokens_to_remove: int) -> None:
        if self.lease and tokens_to_remove <= 0:
            self.length = max(self.length + int(tokens_to_remove), 0)
        else:
            super().crop(tokens_to_remove)

    def __getstate__(self) -> dict[str, Any]:
        self.leave_slots()
        return self.__dict__


def adopt(cache: Any) -> bool:
    """Give the cache our layers, if it is an ordinary one. They keep every token, even under a sliding window."""
    if type(cache) is not DynamicCache or cache.offloading or not cache.layers:
        return False
    if type(cache.layers[0]) is SlotLayer:
        return True
    if any(
        type(each) not in (DynamicLayer, DynamicSlidingWindowLayer) or each.get_seq_length() for each in cache.layers
    ):
        return False
    cache.layers[:] = map(SlotLayer, range(len(cache.layers)))
    return True
