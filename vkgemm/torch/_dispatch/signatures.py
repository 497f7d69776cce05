"""What an operator's schema says of a call: which tensors it writes, and what it gives back."""

from collections.abc import Iterator, Mapping, Sequence
from typing import cast

import torch

from vkgemm.torch._compat import NAME, Kernel, OpOverload, leaves, schema_of
from vkgemm.torch._device.devices import DeviceLike, index_of

Args = Sequence[object]
Kwargs = Mapping[str, object]


def flattened(args: Args, kwargs: Kwargs) -> Iterator[object]:
    """A call's values. An operator's lists do not nest, so this is far quicker than PyTorch's trees."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, list | tuple):
            yield from value
        else:
            yield value


def tensors_in(tree: object) -> list[torch.Tensor]:
    return [each for each in leaves(tree) if isinstance(each, torch.Tensor)]


def device_of(args: Args, kwargs: Kwargs) -> int:
    """The index of the one device that a call's tensors are on, the CPU aside."""
    found = {each.get_device() for each in flattened(args, kwargs) if isinstance(each, torch.Tensor)} - {-1}
    if len(found) > 1:
        names = " and ".join(f"{NAME}:{index}" for index in sorted(found))
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {names}")
    return found.pop() if found else index_of(cast(DeviceLike, kwargs.get("device")))


class Signature:
    def __init__(self, op: OpOverload) -> None:
        self.op, schema = op, schema_of(op)
        self.short_name = schema.name.removeprefix("aten::")
        self.name = self.short_name + f".{schema.overload_name}" * bool(schema.overload_name)
        self.outs = [each.name for each in schema.arguments if each.is_out]
        self._written = [
            (place, each.name)
            for place, each in enumerate(schema.arguments)
            if each.alias_info and each.alias_info.is_write
        ]
        self.is_in_place = bool(self._written) and not self.outs
        has_mark = self.is_in_place and not self.short_name.startswith("__")
        self.family = self.short_name.removesuffix("_" * has_mark)  # of all its overloads and forms
        self._tensor_places = [place for place, each in enumerate(schema.arguments) if str(each.type) == "Tensor"]

    def call(self, args: Args, kwargs: Kwargs) -> object:
        """PyTorch hands a kernel a number in a tensor's place, but takes that back only through another overload."""
        has_number = any(
            not isinstance(args[place], torch.Tensor) for place in self._tensor_places if place < len(args)
        )
        function: Kernel = self.op.overloadpacket if has_number else self.op
        return function(*args, **kwargs)

    def written(self, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
        return tensors_in([args[place] if place < len(args) else kwargs.get(name) for place, name in self._written])
