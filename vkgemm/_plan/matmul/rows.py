"""An operand in the one form that the product kernels address: batches of evenly spaced rows."""

from typing import NamedTuple

from vkgemm._plan.copy import padded_copy
from vkgemm._plan.layout import Layout, reshaped_strides
from vkgemm._plan.matmul.patches import Patches
from vkgemm._plan.matmul.problem import Scaling
from vkgemm._plan.matmul.prologue import Prologue
from vkgemm._plan.plan import Builder, Operand


class Scales(NamedTuple):
    """Contiguous float32, for the rows of one operand of `scaled_mm`."""

    operand: Operand
    scaling: Scaling

    @property
    def blocked(self) -> bool:
        return self.scaling >= Scaling.ROW_BLOCKS


class Rows(NamedTuple):
    operand: Operand
    height: int  # in each batch
    k: int
    stride: int  # elements from one row to the next
    batches: int = 1  # distinct ones; the product's batches cycle through them
    batch_rows: int = 0  # rows from one batch to the next
    scales: Scales | None = None
    prologue: Prologue | None = None
    patches: Patches | None = None  # the rows are an image's pixels, and the product takes its patches

    @property
    def type(self) -> str:
        return self.operand.layout.type


def transposed_copy(builder: Builder, rows: Rows) -> Rows:
    """Of an operand that is stored across k."""
    shape, strides = (rows.batches, rows.k, rows.height), (rows.batch_rows * rows.stride, 1, rows.stride)
    source = rows.operand.viewed(rows.operand.layout._replace(shape=shape, strides=strides, transposed=False))
    copied = view_as_rows(padded_copy(builder, source), rows.batches, rows.k)
    assert copied is not None
    return copied


def view_as_rows(operand: Operand, batches: int, height: int) -> Rows | None:
    """`operand` as [batches, height, k], if its strides allow."""
    layout: Layout = operand.layout
    strides = reshaped_strides(layout.shape[:-1], layout.strides[:-1], (batches, height))
    if strides is None:
        return None
    between_batches = strides[0] if batches > 1 else 0
    stride = strides[1] if height > 1 else 1 if layout.quantized else between_batches
    if layout.quantized and stride != 1:
        return None
    if not between_batches:
        return Rows(operand, height, layout.shape[-1], stride)
    if not stride or between_batches % stride:
        return None
    return Rows(operand, height, layout.shape[-1], stride, batches, between_batches // stride)
