"""`vkgemm::cross_entropy`: it keeps two numbers a row, where PyTorch keeps a second array of the logits' size."""

import numpy as np
import torch
from torch import Tensor

import vkgemm as vg
from vkgemm._backend import Deferred
from vkgemm.torch._device.faults import checked
from vkgemm.torch._device.tensors import as_array, as_tensor
from vkgemm.torch._fused.operator import FusedOperator

MOST_EXPONENTIALS = 1 << 24  # that exist at once

_exponentials = vg.fuse(lambda x, peaks: vg.exp(x.astype(np.float32) - peaks))
_losses = vg.fuse(lambda counts, chosen, peaks, log_sums: vg.where(counts, peaks - chosen + log_sums, 0))


def _forward(logits: Tensor, target: Tensor, ignored: int) -> tuple[Tensor, Tensor]:
    """For logits `[rows, classes]`: the losses `[rows]`, and each row's peak and log-sum as `[2, rows, 1]`."""
    x, wanted = as_array(logits), as_array(target)[:, None]
    statistics, step = vg.zeros((2, len(x), 1), device=x.device), max(MOST_EXPONENTIALS // x.shape[1], 1)
    peaks, log_sums = statistics
    peaks[...] = x.max(1, keepdims=True)
    for rows in (slice(first, first + step) for first in range(0, len(x), step)):
        vg.log(_exponentials(x[rows], peaks[rows]).sum(1, keepdims=True), out=log_sums[rows])
    counts = wanted != ignored
    chosen = vg.take_along_axis(x, checked(vg.where(counts, wanted, 0), x.shape[1]))
    return as_tensor(_losses(counts, chosen, peaks, log_sums).reshape(-1)), as_tensor(statistics)


def _backward(dy: Tensor, _: Tensor, statistics: Tensor, logits: Tensor, target: Tensor, ignored: int) -> list[Tensor]:
    @vg.fuse
    def gradient(
        x: Deferred, peaks: Deferred, sums: Deferred, classes: Deferred, wanted: Deferred, dy: Deferred
    ) -> object:
        found = (vg.exp(x.astype(np.float32) - peaks - sums) - (classes == wanted)) * dy
        return vg.where(wanted == ignored, 0, found).astype(x.dtype)

    x = as_array(logits)
    classes = vg.arange(x.shape[1], device=x.device)
    return [as_tensor(gradient(x, *as_array(statistics), classes, as_array(target)[:, None], as_array(dy)[:, None]))]


def _fake(logits: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    rows = logits.shape[0]
    return logits.new_empty(rows, dtype=torch.float32), logits.new_empty((2, rows, 1), dtype=torch.float32)


cross_entropy = FusedOperator(
    "cross_entropy(Tensor logits, Tensor target, SymInt ignored) -> (Tensor, Tensor)", _forward, _fake
)
cross_entropy.set_backward_kernel(_backward, lambda logits, *_: [logits.new_empty(logits.shape)])
