"""Refuses a model that is too large for the device, before any of it is loaded."""

from typing import Any

import torch

from vkgemm._weights.formats import FORMATS
from vkgemm.torch._quantization.quantize import matrices_of

LADDER = ("Q8_0", "Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K")
WORKING_ROOM = 1.1  # times the weights, for a format to be worth advising


def size_in(model: Any, format: str | None) -> int:
    """In bytes, of a model that may be on the meta device."""
    sizes = {id(each): each.nbytes for each in model.parameters()}
    for _, matrix in matrices_of(model):
        weight = getattr(matrix.module, matrix.name)
        if chosen := format and matrix.format_for(format):
            bits = FORMATS[chosen].device_bytes(8, 256) / 256 if chosen in FORMATS else 16
            sizes[id(weight)] = int(weight.numel() * bits / 8)
    return sum(sizes.values())


def free_bytes(devices: list[Any]) -> int:
    return sum(torch.vk.mem_get_info(each)[1] - torch.vk.memory_allocated(each) for each in devices)


def check_room(model: Any, needed: int, devices: list[Any]) -> None:
    free, names = free_bytes(devices), " with ".join(map(torch.vk.get_device_name, devices))
    if needed > free:
        format = next((each for each in LADDER if size_in(model, each) * WORKING_ROOM <= free), None)
        advice = (
            f"It would fit in the format {format}, at" if format else f"Even {LADDER[-1]} leaves too little room, at"
        )
        raise torch.OutOfMemoryError(
            f"the model takes {_text(needed)}, and {names} has {_text(free)} free. "
            f"{advice} {_text(size_in(model, format or LADDER[-1]))}"
        )


def _text(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
