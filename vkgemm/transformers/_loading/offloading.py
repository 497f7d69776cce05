"""The weights that may stay in the host's memory: in which order they go there, and the line that says what did."""

import logging
from collections import Counter
from enum import IntEnum
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from vkgemm._backend import is_in_host, moved_to_host
from vkgemm.torch._compat import NAME
from vkgemm.torch._device.handles import weights_of
from vkgemm.torch._device.tensors import as_array
from vkgemm.torch._quantization.quantize import Matrix, matrices_of
from vkgemm.torch._quantization.tensor import QuantizedTensor
from vkgemm.transformers._loading.memory_budget import size_text
from vkgemm.transformers._loading.towers import tower_matrices


class Kind(IntEnum):
    """By how much of its size a token reads."""

    EMBEDDINGS = 0
    TOWERS = 1
    EXPERTS = 2
    DENSE_LAYERS = 3


class Unit(NamedTuple):
    """A module's matrices. Tied ones have several modules."""

    kind: Kind
    modules: tuple[str, ...]
    weights: frozenset[torch.Tensor]


def least_read_first(model: PreTrainedModel) -> list[Unit]:
    towers, by_module = tower_matrices(model), dict[str, tuple[Kind, set[torch.Tensor]]]()
    for name, matrix in matrices_of(model):
        if matrix.format_for("F16"):  # or else it is too small to matter, as a router is
            weight = getattr(matrix.module, matrix.name)
            kind = Kind.EXPERTS if weight.ndim > 2 else Kind.DENSE_LAYERS
            kind = Kind.EMBEDDINGS if isinstance(matrix.module, torch.nn.Embedding) else kind
            by_module.setdefault(name.rpartition(".")[0], (Kind.TOWERS if name in towers else kind, set()))[1].add(
                weight
            )
    units: dict[frozenset[torch.Tensor], Unit] = {}
    for module, (kind, weights) in by_module.items():
        tied = units.get(key := frozenset(weights), Unit(kind, (), key))
        units[key] = Unit(max(kind, tied.kind), (*tied.modules, module), key)
    return sorted(units.values(), key=lambda each: each.kind)


def in_host_memory(weight: torch.Tensor, matrix: Matrix) -> torch.Tensor:
    """The same weights, frozen as quantized ones are."""
    if isinstance(weight, QuantizedTensor):
        moved = weight.derived(moved_to_host(weights_of(weight.handle)), weight.dtype)
    else:
        stored = (weight.mT if matrix.is_transposed else weight).clone(memory_format=torch.contiguous_format)
        moved = QuantizedTensor.over(moved_to_host(as_array(stored)), weight.dtype, matrix.is_transposed)
    return torch.nn.Parameter(moved, requires_grad=False)


def report_placement(model: PreTrainedModel) -> None:
    """One line. Python shows it by default only if the model is not all on one device."""
    on_devices, in_host = Counter[torch.device](), Counter[Kind]()
    kinds = {weight: unit.kind for unit in least_read_first(model) for weight in unit.weights}
    for weight in model.parameters():
        stored = weights_of(weight.handle) if isinstance(weight, QuantizedTensor) else None
        if stored is not None and is_in_host(stored):
            in_host[kinds.get(weight, Kind.DENSE_LAYERS)] += stored.nbytes
        else:
            on_devices[weight.device] += weight.nbytes if stored is None else stored.nbytes
    name_of = torch.get_device_module(NAME).get_device_name
    parts = [f"{size_text(size)} on {each} ({name_of(each)})" for each, size in on_devices.items() if each.type == NAME]
    if in_host:
        named = (f"{size_text(in_host[kind])} of {kind.name.lower().replace('_', ' ')}" for kind in sorted(in_host))
        parts.append(f"{', '.join(named)} in the host's memory")
    level = logging.WARNING if len(parts) > 1 else logging.INFO
    logging.getLogger("vkgemm").log(level, "vkgemm: the weights are %s", "; ".join(parts))
