"""Joining arrays, as copies into the parts of a new one."""

from collections.abc import Iterable
from typing import Any

from vkgemm._engine.array import Array, allocate, check_same_device, upload
from vkgemm._engine.device import default_device
from vkgemm._engine.host import HostData
from vkgemm._plan.checks import axis_of
from vkgemm._plan.general.operations import promoted
from vkgemm._plan.layout import contiguous
from vkgemm._weights import quantized


def concat(arrays: Iterable[Any], /, axis: int | None = 0) -> Any:
    """Join arrays along an axis that they have, in their promoted type. With `axis=None` they are flattened first."""
    return _join("concat", list(arrays), axis, is_new_axis=False)


def stack(arrays: Iterable[Any], /, axis: int = 0) -> Any:
    """Join arrays of one shape along a new axis."""
    return _join("stack", list(arrays), axis, is_new_axis=True)


def concatenate(weights: Iterable[Any], axis: Any = ...) -> Any:
    """`concat`, by NumPy's name.

    With no axis, host weights `[..., n, k]` of one format are joined along n, and biases `[n]` too, on the host.
    """
    parts = list(weights)
    if axis is ... and not any(isinstance(part, Array) for part in parts):
        return quantized.join_rows(parts)
    return _join("concatenate", parts, 0 if axis is ... else axis, is_new_axis=False)


def _join(op: str, arrays: list[Any], axis: int | None, is_new_axis: bool) -> Any:
    if not arrays:
        raise ValueError(f"{op}: there are no arrays to join")
    parts = [each if isinstance(each, Array) else HostData(op, each) for each in arrays]
    layouts = [part._layout if isinstance(part, Array) else part.layout for part in parts]
    if any(layout.quantized for layout in layouts):
        raise TypeError(f"{op}: quantized weights are joined on the host, by concatenate with no axis, before asarray")
    devices = [part.device for part in parts if isinstance(part, Array)]
    device = devices[0] if devices else default_device()
    for other in devices:
        check_same_device(op, device, other)
    is_flattened = axis is None and not is_new_axis
    shapes = [(layout.size,) if is_flattened else layout.shape for layout in layouts]
    along = 0 if is_flattened else axis_of(op, axis, len(shapes[0]) + is_new_axis)
    if len({(len(shape), shape[:along], shape[along + (not is_new_axis) :]) for shape in shapes}) > 1:
        raise ValueError(f"{op}: the shapes {shapes} must be the same" + f" but for axis {along}" * (not is_new_axis))
    if is_new_axis:
        shapes = [(*shape[:along], 1, *shape[along:]) for shape in shapes]
    types = tuple({layout.type for layout in layouts})
    shape = (*shapes[0][:along], sum(each[along] for each in shapes), *shapes[0][along + 1 :])
    result, done = allocate(device, contiguous(types[0] if len(types) == 1 else promoted(op, types), shape)), 0
    for part, layout, own in zip(parts, layouts, shapes, strict=True):
        place = result[(*[slice(None)] * along, slice(done, done + own[along]))].reshape(layout.shape)
        place.copy_from(part if isinstance(part, Array) else upload(device, part))
        done += own[along]
    return result if devices else result.numpy()
