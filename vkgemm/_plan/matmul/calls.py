"""`linear` and `matmul`: check the arguments, and bring the operands into the form that the kernels address."""

import math
from typing import Any, NamedTuple

from vkgemm._core.caps import Caps
from vkgemm._plan.checks import broadcast_shapes, broadcasts_to, check_floats, result_layout
from vkgemm._plan.column_order import in_stored_order, restore_order
from vkgemm._plan.copy import as_rows, deliver, packed_copy, padded_copy, rows_are_aligned
from vkgemm._plan.layout import Layout, contiguous
from vkgemm._plan.matmul.lowering import Epilogue, multiply, sum_splits
from vkgemm._plan.matmul.problem import ACTIVATIONS, Problem
from vkgemm._plan.matmul.prologue import Prologue, prologue_of
from vkgemm._plan.matmul.rows import Rows, view_as_rows
from vkgemm._plan.paths import check_path
from vkgemm._plan.plan import Builder, Operand, Plan


class Options(NamedTuple):
    out_dtype: Any
    accumulate: str
    path: str | None
    activation: str | None = None
    norm_eps: float = 0.0
    gate_activation: str = "silu"
    top: int = 0  # of the experts, where `moe_linear` is given their scores

    def relaxed(self, problem: Problem) -> Problem:
        """With the liberties that `accumulate` grants."""
        return problem._replace(half_sums=self.accumulate == "float16", byte_products=self.accumulate == "int32")

    def prologue(self, op: str, x: Layout, norm: Operand | None, gate: Operand | None) -> Prologue | None:
        return prologue_of(op, x, norm, gate, self.norm_eps, self.gate_activation)

    def check(self, op: str) -> None:
        check_path(op, self.path)
        if self.accumulate not in ("float32", "float16", "int32"):
            raise ValueError(f'{op}: accumulate must be "float32", "float16" or "int32", not {self.accumulate!r}')
        if not isinstance(self.activation, str | None) or self.activation not in ACTIVATIONS:
            raise ValueError(f'{op}: activation must be None, "relu", "gelu" or "silu", not {self.activation!r}')


def plan_linear(
    caps: Caps,
    x: Layout,
    w: Layout,
    bias: Layout | None,
    residual: Layout | None,
    norm: Layout | None,
    gate: Layout | None,
    out: Layout | None,
    overlapping: bool,
    options: Options,
) -> Plan:
    options.check("linear")
    check_floats("linear", x=x, bias=bias, residual=residual, w=None if w.quantized else w)
    if not x.shape or len(w.shape) != 2:
        mend = "; matmul takes batches of weights" * (len(w.shape) > 2)
        raise ValueError(f"linear: x must be [..., k] and w [n, k], not {x.shape} and {w.shape}{mend}")
    n, k = w.shape
    if x.shape[-1] != k:
        mend = "; w looks transposed: pass w.T, or call matmul" * (x.shape[-1] == n)
        raise ValueError(f"linear: x {x.shape} and w {w.shape} must end in the same k, with w as [n, k]{mend}")
    shape = (*x.shape[:-1], n)
    if bias and bias.shape != (n,):
        raise ValueError(f"linear: bias must have shape {(n,)} for w {w.shape}, not {bias.shape}")
    if residual and not broadcasts_to(residual.shape, shape):
        raise ValueError(f"linear: residual {residual.shape} does not broadcast to the result's {shape}")
    prologue = options.prologue("linear", x, norm and Operand(4, norm), gate and Operand(5, gate))

    builder = Builder("linear", caps, inputs=6)
    result = builder.output(result_layout("linear", shape, x.type, out, options.out_dtype))
    if result.layout.size:
        rows = math.prod(shape[:-1])
        y, staged = target_rows(builder, result, rows, n, overlapping)
        epilogue = Epilogue(
            y,
            bias and epilogue_rows(builder, Operand(2, bias), 1, n),
            residual and epilogue_rows(builder, Operand(3, residual.broadcast(shape)), rows, n),
            options.activation,
        )
        source = Operand(0, x.broadcast(x.shape if len(x.shape) > 1 else (1, k)))
        if prologue and (
            w.reordered or not (k and prologue.suits_a_kernel(source.layout) and view_as_rows(source, 1, rows))
        ):
            source, prologue = prologue.applied(builder, source), None
        _product(builder, source, Operand(1, w), epilogue, options, prologue)
        deliver(builder, staged, result)
    return builder.plan


def plan_matmul(caps: Caps, a: Layout, b: Layout, out: Layout | None, overlapping: bool, options: Options) -> Plan:
    options.check("matmul")
    if a.quantized:
        raise TypeError(f"matmul: only b may be quantized, but a is {a.type}; compute matmul(b.T, a.T).T")
    check_floats("matmul", a=a, b=None if b.quantized else b)
    if not a.shape or not b.shape:
        raise ValueError(f"matmul: a {a.shape} and b {b.shape} must each have an axis")
    x = a if len(a.shape) > 1 else a.broadcast((1, *a.shape))
    w = b.swapped() if len(b.shape) > 1 else b.broadcast((1, *b.shape))
    if x.shape[-1] != w.shape[-1]:
        mend = "; b looks transposed: pass b.T, or call linear" * (x.shape[-1] == w.shape[-2])
        raise ValueError(f"matmul: a {a.shape} must be [..., m, k] and b {b.shape} [..., k, n], with one k{mend}")
    batch = broadcast_shapes(x.shape[:-2], w.shape[:-2])
    if batch is None:
        raise ValueError(f"matmul: the batch axes of a {a.shape} and b {b.shape} do not broadcast")
    shape = (*batch, *a.shape[-2:-1], *b.shape[-1:] * (len(b.shape) > 1))

    builder = Builder("matmul", caps, inputs=2)
    result = builder.output(result_layout("matmul", shape, a.type, out, options.out_dtype))
    if result.layout.size:
        y, staged = target_rows(builder, result, math.prod(batch) * x.shape[-2], w.shape[-2], overlapping)
        _product(builder, Operand(0, x.broadcast((*batch, *x.shape[-2:]))), Operand(1, w), Epilogue(y), options)
        deliver(builder, staged, result)
    return builder.plan


def _product(
    builder: Builder, x: Operand, w: Operand, epilogue: Epilogue, options: Options, prologue: Prologue | None = None
) -> None:
    """x is [*batch, m, k], and w [..., n, k] broadcasts against it."""
    if not w.layout.quantized and not (rows_are_aligned(w.layout) and _weight_rows(w, w.layout.shape[:-2])):
        across = w.viewed(w.layout._replace(transposed=True))
        is_across = _lies_across(w.layout) and _weight_rows(across, w.layout.shape[:-2])
        w = across if is_across else padded_copy(builder, w)
    stored = w.layout.swapped() if w.layout.transposed else w.layout
    if stored.quantized and stored.shape[-2] > 1 and stored.strides[-2] != 1:
        raise ValueError(
            f"{builder.operation}: the rows of this {stored.type} view are not neighbours in memory; "
            "take the slice on the host and upload it, or dequantize it"
        )
    if w.layout.reordered and w.layout.transposed:
        sums, ordered = (builder.scratch("F32", epilogue.y.layout.shape) for _ in range(2))
        _batched_product(builder, x, w, Epilogue(sums), options)
        restore_order(builder, w, sums, ordered)
        sum_splits(builder, ordered, 1, epilogue)
    else:
        _batched_product(builder, in_stored_order(builder, w, x), w, epilogue, options, prologue)


def _batched_product(
    builder: Builder, x: Operand, w: Operand, epilogue: Epilogue, options: Options, prologue: Prologue | None = None
) -> None:
    (*batch, m, k), n = x.layout.shape, w.layout.shape[-2]
    w = w.viewed(w.layout.broadcast((*batch, n, k))._replace(strides=_batch_strides(w.layout, len(batch))))
    # Inner batch axes that share their weights are just more rows.
    inner = len(batch)
    while inner and not w.layout.strides[inner - 1]:
        inner -= 1
    batches, rows = math.prod(batch[:inner]), math.prod(batch[inner:]) * m
    w_rows = _weight_rows(w, tuple(batch[:inner]))
    if w_rows is None:
        step = batches * rows // batch[0]
        for i in range(batch[0]):
            part = epilogue._replace(y=epilogue.y.indexed(slice(i * step, (i + 1) * step)))
            _batched_product(builder, x.indexed(i), w.indexed(i), part, options)
        return
    x_rows = view_as_rows(x, batches, rows) if rows_are_aligned(x.layout) else None
    is_across = not x_rows and rows == m and _lies_across(x.layout)
    x_across = view_as_rows(x.viewed(x.layout.swapped()), batches, k) if is_across else None
    x_rows = x_rows or x_across or view_as_rows(padded_copy(builder, x), batches, rows) or Rows(x, rows, 0, 0)
    problem = options.relaxed(Problem(rows, n, k, x.layout.type, w.layout.type, batches, x_across=bool(x_across)))
    if w.layout.transposed:
        problem = problem._replace(w_transposed=w.layout.quantized, w_across=not w.layout.quantized)
    multiply(builder, problem, x_rows._replace(prologue=prologue), w_rows, epilogue, options.path)


def _lies_across(layout: Layout) -> bool:
    """Whether it is stored as [k, rows], in pieces that a kernel can read."""
    return layout.shape[-1] > 1 and layout.size > 0 and layout.strides[-1] > 0 and rows_are_aligned(layout.swapped())


def _batch_strides(w: Layout, batch_rank: int) -> tuple[int, ...]:
    own = [stride if size > 1 else 0 for size, stride in zip(w.shape[:-2], w.strides, strict=False)]
    return (*[0] * (batch_rank - len(own)), *own, *w.strides[-2:])


def _weight_rows(w: Operand, batch: tuple[int, ...]) -> Rows | None:
    """The kernels cycle through w's batches, which covers outer axes that share their weights."""
    layout = w.layout.swapped() if w.layout.transposed else w.layout
    outer = next((axis for axis in range(len(batch)) if layout.strides[axis]), len(batch))
    kept = slice(outer, len(batch))
    layout = layout._replace(shape=batch[kept] + layout.shape[-2:], strides=layout.strides[kept] + layout.strides[-2:])
    return view_as_rows(w.viewed(layout), math.prod(batch[kept]), layout.shape[-2])


def target_rows(
    builder: Builder, result: Operand, rows: int, n: int, overlapping: bool
) -> tuple[Operand, Operand | None]:
    """Where the kernel writes, as [rows, n], and the scratch behind that if it cannot write the result itself."""
    view = None if overlapping else as_rows(result.layout, (rows, n))
    if view:
        return result.viewed(view), None
    staged = builder.scratch(result.layout.type, result.layout.shape)
    return staged.viewed(contiguous(result.layout.type, (rows, n))), staged


def epilogue_rows(builder: Builder, operand: Operand, rows: int, n: int) -> Operand:
    view = as_rows(operand.layout, (rows, n))
    return (
        operand.viewed(view)
        if view
        else packed_copy(builder, operand).viewed(contiguous(operand.layout.type, (rows, n)))
    )
