"""Cross-entropy that keeps two numbers a row, where PyTorch keeps a second array of the logits' size."""

from typing import Any

import numpy as np
import torch

import vkgemm as vg
from vkgemm.torch._device.faults import checked
from vkgemm.torch._device.tensors import are_computable_together, as_array, as_tensor
from vkgemm.torch._fused.operator import define

MOST_EXPONENTIALS = 1 << 24  # that exist at once
NO_REDUCTION, MEAN = 0, 1  # and then the sum

_exponentials = vg.fuse(lambda x, peaks: vg.exp(x.astype(np.float32) - peaks))


def _forward(logits: Any, target: Any, ignored: int) -> tuple[Any, Any]:
    """The losses, and each row's peak and the logarithm of its sum."""
    x, target = as_array(logits), as_array(target)
    statistics, step = vg.zeros((2, len(x), 1), device=x.device), max(MOST_EXPONENTIALS // x.shape[1], 1)
    peaks, log_sums = statistics
    peaks[...] = x.max(1, keepdims=True)
    for rows in (slice(first, first + step) for first in range(0, len(x), step)):
        vg.log(_exponentials(x[rows], peaks[rows]).sum(1, keepdims=True), out=log_sums[rows])
    counts = (target != ignored)[:, None]
    chosen = vg.take_along_axis(x, checked(vg.where(counts, target[:, None], 0), x.shape[1]))
    losses = vg.fuse(lambda counts, chosen, peaks, log_sums: vg.where(counts, peaks - chosen + log_sums, 0))
    return as_tensor(losses(counts, chosen, peaks, log_sums).reshape(-1)), as_tensor(statistics)


def _backward(dy: Any, losses: Any, statistics: Any, logits: Any, target: Any, ignored: int) -> list[Any]:
    @vg.fuse
    def gradient(x: Any, peaks: Any, log_sums: Any, classes: Any, target: Any, dy: Any) -> Any:
        found = (vg.exp(x.astype(np.float32) - peaks - log_sums) - (classes == target)) * dy
        return vg.where(target == ignored, 0, found).astype(x.dtype)

    x = as_array(logits)
    classes = vg.arange(x.shape[1], device=x.device)
    return [as_tensor(gradient(x, *as_array(statistics), classes, as_array(target)[:, None], as_array(dy)[:, None]))]


_row_losses = define(
    "cross_entropy",
    "Tensor logits, Tensor target, SymInt ignored",
    _forward,
    lambda logits, *_: tuple(logits.new_empty(each, dtype=torch.float32) for each in _shapes(logits.shape[0])),
    _backward,
    lambda logits, *_: [logits.new_empty(logits.shape)],
)


def _shapes(rows: Any) -> tuple[Any, Any]:
    return (rows,), (2, rows, 1)


def cross_entropy(
    logits: Any, target: Any, weight: Any = None, reduction: int = MEAN, ignored: int = -100, smoothing: float = 0
) -> Any:
    """NotImplemented for any but the plain case of one class a row."""
    is_plain = logits.ndim == 2 and logits.is_floating_point() and weight is None and not smoothing
    is_plain = is_plain and are_computable_together(logits, target)
    if not (is_plain and target.dtype == torch.int64 and target.shape == logits.shape[:1] and logits.numel()):
        return NotImplemented
    losses, _ = _row_losses(logits, target, ignored)
    if reduction != NO_REDUCTION:
        losses = losses.sum() / (target != ignored).sum() if reduction == MEAN else losses.sum()
    return losses.to(logits.dtype)
