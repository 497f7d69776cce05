"""`quantize_`, the weights of a model that it encodes, and the way back."""

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import torch

import vkgemm as vg
from vkgemm._backend import SplitArray, quantize_array
from vkgemm._checkpoints.formats import DENSE, checked_format, layer_format
from vkgemm.torch._compat import NAME
from vkgemm.torch._device.devices import device_at
from vkgemm.torch._device.errors import with_torch_errors
from vkgemm.torch._device.handles import handle_on, stowed_handle, weights_of
from vkgemm.torch._device.tensors import DTYPES, as_array, as_tensor, is_ours
from vkgemm.torch._quantization.tensor import QuantizedTensor

Model = TypeVar("Model", bound=torch.nn.Module)
EXPERT_MATRICES = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")  # a layer has some of them
MOST_DECODED = 1 << 26  # weights at once


class Matrix(NamedTuple):
    """A parameter that only products or lookups read."""

    module: torch.nn.Module
    name: str
    is_transposed: bool = False  # stored as [..., k, n]
    is_table: bool = False

    def format_for(self, asked: str) -> str | None:
        """The format that it gets, or None if it is better left as it is."""
        shape = getattr(self.module, self.name).shape
        rows, width = (shape[-1], shape[-2]) if self.is_transposed else shape[-2:]
        return layer_format(asked, rows, width, self.is_table)


def matrices_of(model: torch.nn.Module) -> Iterator[tuple[str, Matrix]]:
    """A model's matrices, with their full names. Two of transformers' layers are known without importing it."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    for path, module in model.named_modules(remove_duplicate=False):
        found = []
        if isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D":
            found = [Matrix(module, "weight", not isinstance(module, torch.nn.Linear), module is head)]
        elif isinstance(module, torch.nn.Embedding) and module.max_norm is None:
            found = [Matrix(module, "weight", is_table=True)]
        elif hasattr(module, "has_gate") and hasattr(module, "is_transposed"):  # the experts of a layer
            found = [Matrix(module, name, bool(module.is_transposed)) for name in EXPERT_MATRICES]
        for each in found:
            if each.name in dict(module.named_parameters(recurse=False)):
                yield f"{path}.{each.name}".lstrip("."), each


@with_torch_errors
def encoded(
    weight: torch.Tensor, format: str, is_transposed: bool, device: torch.device, dtype: torch.dtype
) -> QuantizedTensor:
    stored = weight.detach().to(device)
    dense = as_array(stored.mT if is_transposed else stored)
    weights = dense.astype(DENSE[format]) if format in DENSE else quantize_array(dense, format)
    if format == "F16" and vg.isinf(weights).any().item():
        raise ValueError("a weight overflows F16; use BF16")
    return QuantizedTensor.over(weights, dtype, is_transposed)


def quantize_(model: Model, format: str) -> Model:
    """Encode the weights of the model's linear layers and embeddings, one at a time, and move it to the device.

    They become frozen, and keep their dtype, which is that of the activations. Gives the same model.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"quantize_ takes a torch.nn.Module, not {type(model).__name__}")
    device = encode_matrices(model, checked_format(format))
    return model if all(map(is_ours, model.parameters())) and all(map(is_ours, model.buffers())) else model.to(device)


def encode_matrices(model: torch.nn.Module, format: str, stows: bool = False) -> torch.device:
    """Gives the device that encoded them. They stay there, or with `stows` each goes to the CPU as it is done."""
    uses = dict[int, list[tuple[str, Matrix]]]()
    for name, matrix in matrices_of(model):
        weight = getattr(matrix.module, matrix.name)
        if torch.nn.parameter.is_lazy(weight) or weight.is_meta or weight.dtype == torch.float64:
            raise ValueError(f"quantize_: {name} must hold values, in float32, float16 or bfloat16")
        if weight.is_floating_point() and not isinstance(weight, QuantizedTensor):
            uses.setdefault(id(weight), []).append((name, matrix))
    device = next((each.device for each in model.parameters() if is_ours(each)), torch.device(NAME))
    for tied in uses.values():
        name, matrix = max(tied, key=lambda use: use[1].is_table)
        if chosen := matrix.format_for(format):
            weight = getattr(matrix.module, matrix.name)
            try:
                new = encoded(
                    weight, chosen, matrix.is_transposed, weight.device if is_ours(weight) else device, weight.dtype
                )
            except ValueError as error:
                raise ValueError(f"quantize_: {name}: {error}") from None
            parameter = as_parameter(new, stows)
            for _, each in tied:
                setattr(each.module, each.name, parameter)
    return device


def decode_matrices(
    model: torch.nn.Module, dtype: torch.dtype | None = None, device: torch.device | None = None
) -> None:
    """Makes its quantized weights ordinary parameters, one at a time. Tied ones stay tied."""
    uses = dict[int, list[tuple[torch.nn.Module, str]]]()
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if isinstance(weight, QuantizedTensor):
                uses.setdefault(id(weight), []).append((module, name))
    for tied in uses.values():
        weight = getattr(*tied[0])
        dense = _dense_copy(weight, dtype or weight.dtype, device or weight.device)
        parameter = torch.nn.Parameter(dense, weight.requires_grad)
        for module, name in tied:
            setattr(module, name, parameter)


@with_torch_errors
def _dense_copy(weight: QuantizedTensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    dense = torch.empty(weight.shape, dtype=dtype, device=device)
    for rows, piece in decoded_pieces(weight, dtype):
        (dense.mT if weight.is_transposed else dense)[rows] = piece
    return dense


def decoded_pieces(weight: QuantizedTensor, dtype: torch.dtype) -> Iterator[tuple[slice, torch.Tensor]]:
    """Its rows or experts as they are stored, some at a time, since the device may have no room for all."""
    stored = weights_of(handle_on(device_at(0), weight.handle) if weight.is_cpu else weight.handle)
    step = max(MOST_DECODED * len(stored) // max(stored.size, 1), 1)
    for first, part in (stored.parts if isinstance(stored, SplitArray) else {0: stored}).items():
        for start in range(0, len(part), step):
            piece = part[start : start + step].astype(DTYPES[dtype])
            yield slice(first + start, first + start + len(piece)), as_tensor(piece)


def as_parameter(weights: QuantizedTensor, stows: bool) -> torch.nn.Parameter:
    held = weights.with_handle(stowed_handle(weights.handle), weights.dtype) if stows else weights
    return torch.nn.Parameter(held, requires_grad=False)
