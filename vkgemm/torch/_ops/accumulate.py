"""Adding into places that may repeat. Sorted, the repeats are neighbours, so it needs no atomics."""

import math

import numpy as np

import vkgemm as vg
from vkgemm._backend import broadcasts_to, defer, share_buffer
from vkgemm.torch._device.errors import require

Key = tuple[vg.Array | slice, ...]  # arrays of integers, and whole slices
RADIX = 4  # one dispatch reads up to eight arrays

_next_place = vg.fuse(lambda outer, index, size: outer * size + index.astype(np.int64) % size)


def add_at(x: vg.Array, key: Key, values: vg.Array) -> None:
    """`x[key] += values`, with every repeat counted."""
    if any(isinstance(each, slice) for each in key):
        leading, rows = x.ndim, vg.arange(x.size, dtype=vg.int64, device=x.device).reshape(x.shape)[key]
    else:
        leading, rows = len(key), _next_place(0, key[0], x.shape[0])
        for index, size in zip(key[1:], x.shape[1:], strict=False):
            rows = _next_place(rows, index, size)
    shape = (*rows.shape, *x.shape[leading:])
    require_fit(values, shape)
    if not math.prod(shape):
        return
    addends = values if values.shape == shape else vg.empty(shape, values.dtype, device=x.device).copy_from(values)
    table = x.reshape(math.prod(x.shape[:leading]), -1)
    rows, sums = _totals(rows.reshape(-1), addends.reshape(rows.size, -1), len(table))
    table[rows] = table[rows] + sums
    if not share_buffer(table, x):
        x.copy_from(table.reshape(x.shape))


def require_fit(values: vg.Array, shape: tuple[int, ...]) -> None:
    """PyTorch's meta kernels leave this check out."""
    fits = broadcasts_to(values.shape, (1,) * (values.ndim - len(shape)) + shape)
    require(fits, "its values do not broadcast to the indexed shape")


def summed_rows(rows: vg.Array, addends: vg.Array, count: int) -> vg.Array:
    """A new table of `count` rows, each the sum of its addends. Those of row `count` are left out."""
    table = vg.zeros((count, addends.shape[1]), addends.dtype, device=addends.device)
    rows, sums = _totals(rows, addends, count)
    table[rows] = sums
    return table


def _totals(rows: vg.Array, addends: vg.Array, count: int) -> tuple[vg.Array, vg.Array]:
    rows, order = vg.topk(rows, len(rows), largest=False)
    sums = _running_sums(rows, addends[order])
    # Only a row's last sum is whole. The others are sent out of range, where nothing is written.
    rows[:-1] = vg.where(rows[:-1] == rows[1:], count, rows[:-1])
    return rows, sums


def _running_sums(rows: vg.Array, addends: vg.Array) -> vg.Array:
    """Each round multiplies how many of its row's earlier addends a sum holds. A margin of no row lies before them."""
    count, reach = len(rows), 1
    owners = vg.concat([vg.full((count,), -1, rows.dtype, device=rows.device), rows])[:, None]
    dtype = addends.dtype if addends.dtype.kind in "iub" else np.float32
    sums, spare = (vg.empty((2 * count, addends.shape[1]), dtype, device=rows.device) for _ in range(2))
    sums[count:] = addends
    while reach < count:
        total, own = defer(sums[count:]), defer(owners[count:])
        for back in range(reach, min(RADIX * reach, count), reach):
            earlier = slice(count - back, -back)
            total = vg.where(own == owners[earlier], total + sums[earlier], total)
        total.call(spare[count:]).run()
        sums, spare, reach = spare, sums, RADIX * reach
    return sums[count:]
