"""A compiled graph may move a read past a write, which is right only while the two touch different memory.

PyTorch checks that for the inputs of the first call alone.
"""

from collections.abc import Sequence

import torch
from torch.fx import GraphModule

from vkgemm.torch._compat import Kernel, Wrapper, written_inputs
from vkgemm.torch._device.tensors import span_of


def guard_against_aliases(graph: GraphModule, compiled: Kernel) -> Kernel:
    """The compiled graph. A call that writes memory which another input shares runs the steps as they were written."""
    written = written_inputs(graph)

    def run(*inputs: object) -> object:
        return graph(*inputs) if _are_aliased(inputs, written) else compiled(*inputs)

    return run if written else compiled


def _are_aliased(inputs: Sequence[object], written: list[int]) -> bool:
    by_storage: dict[int, list[tuple[int, torch.Tensor]]] = {}
    for place, each in enumerate(inputs):
        if isinstance(each, torch.Tensor) and not isinstance(each, Wrapper) and each.layout == torch.strided:
            by_storage.setdefault(id(each.untyped_storage()), []).append((place, each))
    return any(
        place in written and place != other_place and _overlap(one, other)
        for sharers in by_storage.values()
        if len(sharers) > 1
        for place, one in sharers
        for other_place, other in sharers
    )


def _overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    first, other_first = (int(each.storage_offset()) * each.itemsize for each in (one, other))
    size, other_size = (span_of(each.shape, each.stride()) * each.itemsize for each in (one, other))
    return first < other_first + other_size and other_first < first + size
