"""`rotate` as one dispatch: a norm, and rope by given cosines and sines (shaders/lib/given_rotation.glsl)."""

from numpy.typing import DTypeLike

from vkgemm._core.caps import Caps
from vkgemm._core.dtypes import ABSENT, SHADER_TYPES
from vkgemm._core.errors import UnsupportedError
from vkgemm._plan.checks import broadcasts_to, check_floats, result_layout
from vkgemm._plan.copy import PIECE, aligned_rows, packed_copy, rows_are_aligned
from vkgemm._plan.layout import Layout
from vkgemm._plan.plan import Builder, Operand, Plan, next_power_of_two
from vkgemm._plan.rowwise.views import OUTER_AXES, run_on_rows, views_of

WIDEST_ROW = 1024  # a piece for each invocation of the least workgroup that Vulkan allows


def can_rotate(d: int, turned: int) -> bool:
    """Whether the kernels take a head of d elements, of which so many turn."""
    return d % PIECE == turned % (2 * PIECE) == 0 < d <= WIDEST_ROW


def check_rotation(op: str, x: Layout, cos: Layout, sin: Layout, norm: Layout | None, turned: int | None) -> int:
    """Gives the number of elements that turn."""
    check_floats(op, x=x, cos=cos, sin=sin, norm=norm)
    if not x.shape or not cos.shape or cos.shape != sin.shape or not broadcasts_to(cos.shape[:-1], x.shape[:-1]):
        raise ValueError(f"{op}: cos {cos.shape} and sin {sin.shape} must be alike, and broadcast to rows of {x.shape}")
    if cos.type != sin.type:
        raise TypeError(f"{op}: cos and sin must have one dtype")
    d, width = x.shape[-1], cos.shape[-1]
    turned = width if turned is None else turned
    if not 0 < turned <= d or turned not in (width, 2 * width):
        raise ValueError(
            f"{op}: {turned} of d = {d} elements cannot turn by {width} cosines; give one for each, or pair"
        )
    if norm and norm.shape != (d,):
        raise ValueError(f"{op}: a norm must have shape {(d,)}, not {norm.shape}")
    if not can_rotate(d, turned):
        raise UnsupportedError(
            f"{op}: d must be a multiple of 8 up to {WIDEST_ROW}, and the part that turns one of 16, not {d} and "
            f"{turned}; use rms_norm and elementwise functions"
        )
    return turned


def rotation_constants(cos: Layout | None, turned: int, norm: Layout | None) -> dict[str, int]:
    constants = {"NORM_TYPE": SHADER_TYPES[norm.type] if norm else ABSENT}
    if cos:
        constants |= {"TURNED_PIECES": turned // (2 * PIECE), "TABLE_PIECES": cos.shape[-1] // PIECE}
        constants["TABLE_TYPE"] = SHADER_TYPES[cos.type]
    return constants


def plan_rotate(
    caps: Caps,
    x: Layout,
    cos: Layout,
    sin: Layout,
    norm: Layout | None,
    out: Layout | None,
    overlapping: bool,
    options: tuple[int | None, float, DTypeLike | None],
) -> Plan:
    given, eps, out_dtype = options
    turned = check_rotation("rotate", x, cos, sin, norm, given)
    builder = Builder("rotate", caps, inputs=4)
    result = builder.output(result_layout("rotate", x.shape, x.type, out, out_dtype))
    if not x.size:
        return builder.plan
    cosines, sines = Operand(1, cos), Operand(2, sin)
    if len(x.shape) > OUTER_AXES + 1:  # `views_of` might copy the cosines, and the sines must have their strides
        cosines, sines = (
            each.viewed(each.layout.broadcast((*x.shape[:-1], cos.shape[-1]))) for each in (cosines, sines)
        )
    if cosines.layout != sines.layout or not rows_are_aligned(cos) or len(x.shape) > OUTER_AXES + 1:
        cosines, sines = packed_copy(builder, cosines), packed_copy(builder, sines)
    weights = aligned_rows(builder, Operand(3, norm)).read() if norm else 0
    views = views_of(builder, aligned_rows(builder, Operand(0, x)), cosines, result, overlapping)
    constants = rotation_constants(cos, turned, norm) | {"ROW_THREADS": next_power_of_two(x.shape[-1] // PIECE)}
    run_on_rows(
        builder, "rotate", views, x.shape[-1], constants, {"sines": sines.read(), "weights": weights, "eps": eps}
    )
    return builder.plan
