"""Pooling and upsampling, and their gradients. The parameters are those of PyTorch's schemas."""

from collections.abc import Callable, Sequence
from functools import partial

import vkgemm as vg
from vkgemm import Array
from vkgemm._backend import LONGEST_AXIS, describe, gradient_of, strided_view
from vkgemm.torch._device.errors import require
from vkgemm.torch._dispatch.runners import ArrayFunction
from vkgemm.torch._ops.functions import require_floats

Sizes = Sequence[int]
_Arguments = tuple[tuple[object, ...], dict[str, object]]  # of one of vkgemm's operations


def _batched(x: Array, rank: int) -> Array:
    require(x.size, "a tensor is empty")
    return x if x.ndim == rank + 2 else x[None]


def _max_pooling(
    rank: int,
    x: Array,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> _Arguments:
    require_floats(x)
    require(max(dilation) <= min(x.shape[-rank:]), "a window may hold nothing but padding")
    require(
        all(2 * a <= b for a, b in zip([*padding] * rank, [*size] * rank, strict=False)), "its padding is too large"
    )
    options = {"stride": stride or size, "padding": padding, "dilation": dilation, "ceil_mode": ceil_mode}
    return (_batched(x, rank), size), {**options, "return_indices": True}


def _averaging(
    rank: int,
    x: Array,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> _Arguments:
    require_floats(x)
    require(divisor is None or 0 < abs(divisor) < 2**31, "its divisor is 0, or huge")
    options = {"stride": stride or size, "padding": padding, "ceil_mode": ceil_mode}
    return (_batched(x, rank), size), {**options, "count_padding": counts_padding, "divisor": divisor}


def _resizing(mode: str, x: Array, size: Sizes, *others: float | None) -> _Arguments:
    """`others` are whether to align the corners, if it is linear, and then each axis's scale."""
    align_corners, *scales = others if mode == "linear" else (False, *others)
    if mode != "linear" and x.dtype == vg.uint8:
        x = x.astype(vg.float16)
    require_floats(x)
    require(x.size and max(*size, *x.shape[2:]) <= LONGEST_AXIS, "a tensor is empty, or an axis too long")
    options: dict[str, object] = {"mode": mode, "align_corners": align_corners}
    if any(scales) and not align_corners:
        axes = zip(x.shape[2:], size, scales + [None] * len(size), strict=False)
        # PyTorch copies an axis that keeps its size, whatever its scale.
        options["scales"] = [scale if scale and scale > 0 and new != old else new / old for old, new, scale in axes]
    return (x, size), options


def _run(operation: object, arguments: Callable[..., _Arguments], *given: object) -> Array | tuple[Array, Array]:
    found: Array | tuple[Array, Array] = describe("", operation, *arguments(*given)).run()
    return found


def _gradient(operation: object, arguments: _Arguments, dy: Array, indices: Array | None = None) -> Array:
    dx: Array = gradient_of(describe("", operation, *arguments), dy, indices).run()
    return dx


def _max_pool_backward(
    rank: int, dy: Array, x: Array, size: Sizes, stride: Sizes, padding: Sizes, gaps: Sizes, ceils: bool, indices: Array
) -> Array:
    arguments = _max_pooling(rank, x, size, stride, padding, gaps, ceils)
    return _gradient(vg.max_pool, arguments, _batched(dy, rank), _batched(indices, rank))


def _avg_pool_backward(
    rank: int,
    dy: Array,
    x: Array,
    size: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceils: bool,
    counts: bool,
    by: int | None,
) -> Array:
    return _gradient(vg.avg_pool, _averaging(rank, x, size, stride, padding, ceils, counts, by), _batched(dy, rank))


def _resize_backward(mode: str, dy: Array, size: Sizes, shape: Sizes, *others: float | None) -> Array:
    require_floats(dy)
    like = strided_view(dy, 0, dy.format, tuple(shape), (0,) * len(shape))
    return _gradient(vg.resize, _resizing(mode, like, size, *others), dy)


def _rows(rank: int, linear: str) -> dict[str, ArrayFunction]:
    rows: dict[str, ArrayFunction] = {}
    for name, mode in (
        ("upsample_nearest", "nearest"),
        ("_upsample_nearest_exact", "nearest-exact"),
        (linear, "linear"),
    ):
        rows[f"{name}{rank}d"] = partial(_run, vg.resize, partial(_resizing, mode))
        rows[f"{name}{rank}d_backward"] = partial(_resize_backward, mode)
    if rank > 1:  # PyTorch pools one axis as two
        rows[f"max_pool{rank}d_with_indices"] = partial(_run, vg.max_pool, partial(_max_pooling, rank))
        rows[f"max_pool{rank}d_with_indices_backward"] = partial(_max_pool_backward, rank)
        rows[f"avg_pool{rank}d"] = partial(_run, vg.avg_pool, partial(_averaging, rank))
        rows[f"avg_pool{rank}d_backward"] = partial(_avg_pool_backward, rank)
    return rows


WINDOWED = _rows(1, "upsample_linear") | _rows(2, "upsample_bilinear") | _rows(3, "upsample_trilinear")
