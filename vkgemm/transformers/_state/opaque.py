"""Stand-ins for what only the device has while a step is recorded."""

from collections.abc import Callable
from typing import NoReturn

import torch

import vkgemm as vg

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or")
_OTHER_USES = ("lt", "le", "gt", "ge", "eq", "ne", "neg", "invert", "bool", "index", "len", "iter", "getitem")


class Opaque:
    """It stands for a value that only the device has. Any use of it as a number or a tensor ends the recording."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def refuse(self, *_: object) -> NoReturn:
        raise vg.UnsupportedError(self.reason)

    def to(self, device: object, non_blocking: bool = False) -> "Opaque":
        """accelerate sends all of a layer's arguments to its device."""
        return self if isinstance(device, torch.device | str | int) else self.refuse()

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # Python and its libraries probe for these
            raise AttributeError(name)
        self.refuse()

    @classmethod
    def __torch_function__(cls, function: Callable[..., object], *_: object) -> NoReturn:
        raise vg.UnsupportedError(f"it gives its keys, its mask or its cache's length to {function.__name__}")


for _name in (*_ARITHMETIC, *(f"r{each}" for each in _ARITHMETIC), *_OTHER_USES):
    setattr(Opaque, f"__{_name}__", Opaque.refuse)
