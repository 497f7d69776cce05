"""Adding into places that may repeat. Sorted, the repeats are neighbours, so it needs no atomics."""

import math
from typing import Any

import numpy as np

import vkgemm as vg


def add_at(x: Any, key: tuple[Any, ...], values: Any) -> None:
    """`x[key] += values`, with every repeat counted. The key holds arrays of integers and whole slices."""
    rows: Any = 0
    if any(isinstance(each, slice) for each in key):
        leading, rows = x.ndim, vg.arange(x.size, dtype=vg.int64, device=x.device).reshape(x.shape)[key]
    else:
        leading = len(key)
        for index, size in zip(key, x.shape, strict=False):
            rows = _next_place(rows, index, size)
    shape = (*rows.shape, *x.shape[leading:])
    if not math.prod(shape):
        return
    addends = vg.zeros(shape, _sum_dtype(x), device=x.device).copy_from(values)
    table = x.reshape(math.prod(x.shape[:leading]), -1)
    _add_rows(table, rows.reshape(-1), addends.reshape(rows.size, -1))
    if table._buffer is not x._buffer:
        x.copy_from(table.reshape(x.shape))


def _sum_dtype(x: Any) -> Any:
    return x.dtype if x.dtype.kind in "iub" else np.float32


@vg.fuse
def _next_place(outer: Any, index: Any, size: int) -> Any:
    return outer * size + index.astype(np.int64) % size


@vg.fuse
def _with_earlier(sums: Any, earlier: Any, is_same_row: Any) -> Any:
    return vg.where(is_same_row, sums + earlier, sums)


def _add_rows(table: Any, rows: Any, addends: Any) -> None:
    rows, order = vg.topk(rows, len(rows), largest=False)
    sums, reach = addends[order], 1
    while reach < len(rows):  # each round doubles how many of its row's earlier addends a sum holds
        sums[reach:] = _with_earlier(sums[reach:], sums[:-reach], (rows[reach:] == rows[:-reach])[:, None])
        reach *= 2
    # Only a row's last sum is whole. The others are sent out of range, where nothing is written.
    rows[:-1] = vg.where(rows[:-1] == rows[1:], len(table), rows[:-1])
    table[rows] = table[rows] + sums
