"""Convolution, pooling, resizing and group norm, on images `[batch, channels, *sizes]` in either memory order."""

from collections.abc import Sequence

from numpy.typing import ArrayLike, DTypeLike

from vkgemm._ops.call import Call, GeneralCall, operation, require
from vkgemm._plan.checks import real_number, whole_number
from vkgemm._plan.general.group_norm import Grouping, plan_batch_norm, plan_given_norm, plan_group_norm
from vkgemm._plan.layout import Shape
from vkgemm._plan.matmul.patches import Window
from vkgemm._plan.rowwise.elementwise import LARGEST_EPS
from vkgemm._plan.windows.conv import ConvOptions, plan_conv, plan_conv_backward
from vkgemm._plan.windows.resize import LONGEST_AXIS, Resizing, plan_resize
from vkgemm._plan.windows.sliding import Mode, Pooling, plan_pool, plan_pool_backward

Sizes = int | Sequence[int]  # one for all axes, or one for each
LARGEST_STEP = 1 << 20  # of a window's size, stride, padding or dilation


def _sizes(op: str, name: str, given: Sizes, least: int = 1, most: int = LARGEST_STEP) -> Shape:
    return tuple(
        whole_number(op, name, each, least, most) for each in (given if isinstance(given, Sequence) else [given])
    )


def _conv_options(
    op: str, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int, transposed: bool, extra: Sizes
) -> ConvOptions:
    steps = _sizes(op, "stride", stride), _sizes(op, "padding", padding, 0), _sizes(op, "dilation", dilation)
    groups = whole_number(op, "groups", groups, 1, 2**31 - 1)
    return ConvOptions(*steps, groups, bool(transposed), _sizes(op, "output_padding", extra, 0))


@operation
def conv(
    x: ArrayLike,
    weight: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    transposed: bool = False,
    output_padding: Sizes = 0,
    out: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    path: str | None = None,
) -> Call:
    """PyTorch's convolution of x `[batch, in, *sizes]`, with 1 to 3 sizes, by weight `[out, in / groups, *taps]`.

    If `transposed`, weight is `[in, out / groups, *taps]`. The result has its channels last in memory if x has.
    """
    require("conv", x=x, weight=weight)
    options = _conv_options("conv", stride, padding, dilation, groups, transposed, output_padding)
    return Call("conv", plan_conv, (x, weight, bias), out, options._replace(out_dtype=out_dtype, path=path))


@operation
def conv_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike,
    *,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    transposed: bool = False,
    output_padding: Sizes = 0,
    only: str | None = None,
    path: str | None = None,
) -> Call:
    """The gradients of `conv`'s x and weight, from that of its result. `only="x"` or `"weight"` gives that one."""
    require("conv_backward", dy=dy, x=x, weight=weight)
    options = _conv_options("conv_backward", stride, padding, dilation, groups, transposed, output_padding)
    return Call("conv_backward", plan_conv_backward, (dy, x, weight), None, options._replace(only=only, path=path))


def _pooling(
    op: str, mode: Mode, size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> Pooling:
    taps = _sizes(op, "size", size)
    steps = taps if stride is None else _sizes(op, "stride", stride)
    window = Window(taps, steps, _sizes(op, "padding", padding, 0), _sizes(op, "dilation", dilation))
    return Pooling(op, mode, window, bool(ceil_mode))


@operation
def max_pool(
    x: ArrayLike,
    size: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Call:
    """The largest in each window, as in PyTorch. `return_indices` adds their int64 places in their own channels."""
    require("max_pool", x=x)
    pooling = _pooling("max_pool", Mode.LARGEST, size, stride, padding, dilation, ceil_mode)
    return Call("max_pool", plan_pool, (x,), None, pooling._replace(gives_indices=bool(return_indices)))


@operation
def avg_pool(
    x: ArrayLike,
    size: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Call:
    """The mean of each window, as in PyTorch, or its sum over `divisor`."""
    require("avg_pool", x=x)
    pooling = _pooling("avg_pool", Mode.AVERAGES, size, stride, padding, 1, ceil_mode)
    if divisor is not None and not whole_number("avg_pool", "divisor", divisor, -(2**31), 2**31 - 1):
        raise ValueError("avg_pool: divisor must not be 0")
    return Call(
        "avg_pool",
        plan_pool,
        (x,),
        None,
        pooling._replace(counts_padding=bool(count_padding), divisor=int(divisor or 0)),
    )


@operation
def resize(
    x: ArrayLike, size: Sizes, *, mode: str = "nearest", align_corners: bool = False, scales: Sequence[float] = ()
) -> Call:
    """x with these sizes, by "nearest", "nearest-exact" or "linear", as in PyTorch's `interpolate`.

    `scales` says by how much each axis grows, where that is not quite the ratio of its sizes.
    """
    require("resize", x=x)
    factors = tuple(real_number("resize", "scales", each, 1 / LONGEST_AXIS, 2 * LONGEST_AXIS) for each in scales)
    resizing = Resizing(_sizes("resize", "size", size, 1, 2**31 - 1), mode, bool(align_corners), factors)
    return Call("resize", plan_resize, (x,), None, resizing)


def gradient_of(forward: Call, dy: ArrayLike, indices: ArrayLike | None = None) -> Call:
    """The gradient of x, for a call of `max_pool`, `avg_pool` or `resize`. The first needs the indices that it gave."""
    x, *_, options = forward.request.arguments
    if isinstance(options, Pooling):
        return GeneralCall(options.op, plan_pool_backward, (dy, indices), None, (options, x.shape))
    return Call("resize", plan_resize, (dy,), None, options._replace(sizes=x.shape[2:], backward=True))


@operation
def group_norm(
    x: ArrayLike,
    groups: int,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    return_statistics: bool = False,
) -> Call:
    """`activation((x - mean) / sqrt(variance + eps) * weight + bias)`, over each group of x `[batch, channels, ...]`.

    `return_statistics` adds the means, and one over the roots, as float32 `[batch, groups]`.
    """
    require("group_norm", x=x)
    numbers = (
        whole_number("group_norm", "groups", groups, 1, 2**31 - 1),
        real_number("group_norm", "eps", eps, 0, LARGEST_EPS),
    )
    return Call(
        "group_norm", plan_group_norm, (x, weight, bias), None, Grouping(*numbers, activation, bool(return_statistics))
    )


def batch_norm(x: ArrayLike, weight: ArrayLike | None, bias: ArrayLike | None, eps: float, *given: ArrayLike) -> Call:
    """As `group_norm` with its statistics, where a group is one channel of all of x `[batch, channels, pixels]`.

    If each channel's mean and variance are `given`, it gives only the result.
    """
    return Call("batch_norm", plan_given_norm if given else plan_batch_norm, (x, weight, bias, *given), None, eps)
