"""Where peft must change a weight that is quantized: to merge an adapter into it, or to train a copy of it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.nn import Module, Parameter

from vkgemm._backend import is_in_host, moved_to_host
from vkgemm._checkpoints.formats import DENSE, FORMATS, layer_format, levels_of
from vkgemm.torch._compat import NAME, Kernel, adapted_by, merged_count, serve_peft
from vkgemm.torch._device.handles import weights_of
from vkgemm.torch._quantization.quantize import as_parameter, decode_matrices, decoded_pieces, encoded
from vkgemm.torch._quantization.tensor import QuantizedTensor

_UNMERGED = "_weight_before_merging"
FINEST_FORMAT = "Q8_0"  # for weights whose own format has no encoder


def serve_adapters() -> None:
    serve_peft(_merge, _unmerge, decode_matrices)


def _merge(usual: Kernel, layer: Module, *args: object, **kwargs: object) -> object:
    module, name = adapted_by(layer)
    weight, count = getattr(module, name, None), merged_count(layer)
    if not isinstance(weight, QuantizedTensor):
        return usual(layer, *args, **kwargs)
    with _decoded(module, name, weight) as dense:
        usual(layer, *args, **kwargs)
    if merged_count(layer) > count:
        setattr(module, name, _encoded_like(weight, dense))
        vars(layer).setdefault(_UNMERGED, weight)
    return None


def _unmerge(usual: Kernel, layer: Module, *args: object, **kwargs: object) -> object:
    """The first weights come back, since a difference would be rounded once more."""
    if (first := vars(layer).pop(_UNMERGED, None)) is None:
        return usual(layer, *args, **kwargs)
    module, name = adapted_by(layer)
    now = getattr(module, name)
    with _decoded(module, name, first):
        usual(layer, *args, **kwargs)  # for the bias, and peft's own records
    first = first.to(now.device, now.dtype)
    setattr(module, name, Parameter(first if isinstance(now, QuantizedTensor) else first.decoded(), now.requires_grad))
    return None


@contextmanager
def _decoded(module: Module, name: str, weight: QuantizedTensor) -> Iterator[Parameter]:
    setattr(module, name, dense := Parameter(weight.changed(torch.float32).decoded(), requires_grad=False))
    try:
        yield dense
    finally:
        setattr(module, name, weight)


def _encoded_like(old: QuantizedTensor, dense: torch.Tensor) -> Parameter:
    *_, rows, width = old.stored_shape
    format = old.format if old.format in FORMATS else layer_format(FINEST_FORMAT, rows, width, False)
    if old.format == "F32" or format is None:
        return Parameter(dense.to(old.dtype), requires_grad=False)
    if format == old.format and format not in DENSE:
        _round_stochastically(dense.detach().mT if old.is_transposed else dense.detach(), old)
    device = torch.device(NAME) if old.is_cpu else old.device  # a pipeline's part may be waiting on the CPU
    weights = weights_of(encoded(dense, format, old.is_transposed, device, old.dtype).handle)
    weights = moved_to_host(weights) if not old.is_cpu and is_in_host(weights_of(old.handle)) else weights
    return as_parameter(old.derived(weights, old.dtype), stows=old.is_cpu)


def _round_stochastically(stored: torch.Tensor, old: QuantizedTensor) -> None:
    """Makes each change from `old` a whole number of steps, which is right on average.

    An adapter moves most weights by a small part of a step, so the nearest level would be the old one.
    """
    levels, generator = levels_of(old.format), torch.Generator().manual_seed(0)
    for rows, piece in decoded_pieces(old, torch.float32):
        before = piece.to(stored.device).reshape(-1, levels.weights)
        if levels.has_minimum:
            step = (before.amax(1, keepdim=True) - before.amin(1, keepdim=True)) / (levels.codes - 1)
        else:
            step = before.abs().amax(1, keepdim=True) * (2 / levels.codes)
        after = stored[rows].reshape(before.shape)
        steps = ((after - before) / step + torch.rand(before.shape, generator=generator, device=stored.device)).floor()
        stored[rows] = torch.where(steps.isfinite(), before + steps * step, after).view(piece.shape)
