"""`scaled_mm`: check the operands and their scales, and hand them to the product kernels."""

from vkgemm._core.caps import Caps
from vkgemm._core.dtypes import FLOAT8_TYPES, type_name
from vkgemm._plan.checks import check_floats, result_layout
from vkgemm._plan.copy import aligned_rows, contiguous_as, deliver
from vkgemm._plan.layout import IMMEDIATE, VECTOR_BYTES, Layout, Shape
from vkgemm._plan.matmul.calls import Options, target_rows
from vkgemm._plan.matmul.lowering import Epilogue, multiply
from vkgemm._plan.matmul.problem import SCALE_BLOCK, Problem, Scaling
from vkgemm._plan.matmul.rows import Rows, Scales
from vkgemm._plan.plan import Builder, Operand, Plan, ceil_div, round_up

TWO_BIT_FORMAT = "INT2_ROW"


def plan_scaled(
    caps: Caps,
    a: Layout,
    b: Layout,
    a_scale: Layout,
    b_scale: Layout,
    out: Layout | None,
    overlapping: bool,
    options: Options,
) -> Plan:
    _check(a, b, options)
    (m, k), n = a.shape, b.shape[0]
    scalings = _scaling("a_scale", a_scale, a), _scaling("b_scale", b_scale, b)
    builder = Builder("scaled_mm", caps, inputs=4)
    result = builder.output(result_layout("scaled_mm", (m, n), "F32", out, options.out_dtype))
    if result.layout.size:
        y, staged = target_rows(builder, result, m, n, overlapping)
        x = _rows(builder, Operand(0, a), Operand(2, a_scale), scalings[0])
        w = _rows(builder, Operand(1, b), Operand(3, b_scale), scalings[1])
        problem = Problem(m, n, k, a.type, b.type, blocked=a.type == "I8" and max(scalings) >= Scaling.ROW_BLOCKS)
        multiply(builder, problem, x, w, Epilogue(y), options.path)
        deliver(builder, staged, result)
    return builder.plan


def _check(a: Layout, b: Layout, options: Options) -> None:
    if options.accumulate not in ("float32", "float16"):
        raise ValueError(f'scaled_mm: accumulate must be "float32" or "float16", not {options.accumulate!r}')
    options.check("scaled_mm")
    are_float8 = a.type in FLOAT8_TYPES and b.type in FLOAT8_TYPES
    if not are_float8 and not (a.type == "I8" and b.type in ("I8", TWO_BIT_FORMAT)):
        raise TypeError(
            f"scaled_mm: a and b must both be float8 or both int8, not {type_name(a.type)} and {type_name(b.type)}. "
            "With int8 a, b may also be 2-bit from_groups weights with whole-row groups. linear takes other weights"
        )
    if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[1] != b.shape[1] or b.transposed:
        is_transposed = b.transposed or (len(b.shape) == 2 and a.shape[1:] == b.shape[:1])
        mend = "; b looks transposed: pass b.T" * is_transposed
        raise ValueError(f"scaled_mm: a {a.shape} must be [m, k] and b {b.shape} [n, k], with one k{mend}")
    if b.quantized and b.shape[0] > 1 and b.strides[0] != 1:
        raise ValueError(f"scaled_mm: the rows of b {b.shape} must be neighbours; upload a copy")


def _scaling(name: str, scale: Layout, operand: Layout) -> Scaling:
    if scale == IMMEDIATE:
        return Scaling.IMMEDIATE
    check_floats("scaled_mm", **{name: scale})
    if scale.shape in ((), (1,), (1, 1)):
        return Scaling.PER_TENSOR
    rows, blocks = operand.shape[0], ceil_div(operand.shape[1], SCALE_BLOCK)
    shapes: dict[Shape, Scaling] = {(rows, 1): Scaling.PER_ROW}
    if not operand.quantized:
        shapes.setdefault((rows, blocks), Scaling.ROW_BLOCKS)
    if not operand.quantized and name == "b_scale":
        shapes.setdefault((ceil_div(rows, SCALE_BLOCK), blocks), Scaling.TILE_BLOCKS)
    if scale.shape not in shapes:
        mend = "; it looks transposed: pass its .T" * (scale.shape[::-1] in shapes)
        mend += f"; pass {name}[:, None]" * (scale.shape == (rows,))
        raise ValueError(
            f"scaled_mm: for {name[0]} {operand.shape}, {name} must be a scalar or have shape "
            f"{' or '.join(map(str, shapes))}, not {scale.shape}{mend}"
        )
    return shapes[scale.shape]


def _rows(builder: Builder, operand: Operand, scale: Operand, scaling: Scaling) -> Rows:
    (height, k), stride = operand.layout.shape, 1
    if not operand.layout.quantized:
        operand = aligned_rows(builder, operand, VECTOR_BYTES)
        stride = operand.layout.strides[0] if height > 1 else round_up(k, VECTOR_BYTES)
    if scaling != Scaling.IMMEDIATE:
        scale = contiguous_as(builder, scale, "F32")
    return Rows(operand, height, k, stride, scales=Scales(scale, scaling))
