"""Private arrays with the very layouts of a call's operands, so that plans made for the call run on them."""

from vkgemm._core.dtypes import FLOAT_TYPES, ITEM_SIZES
from vkgemm._engine.array import Array, asarray, empty
from vkgemm._engine.device import Device
from vkgemm._engine.services import copy_buffer
from vkgemm._plan.layout import VECTOR_BYTES, Layout
from vkgemm._plan.plan import ceil_div, round_up
from vkgemm._weights.samples import BLOCK_FORMATS, random_weights

# At this size a missing bias shows beside a long sum, and a softmax is neither flat nor one-hot.
VALUE_SIZE = 0.5
ROW_ELEMENTS = 4096


def can_be_random(layout: Layout) -> bool:
    """Integers and booleans are ids, lengths and masks, whose values decide what work there is. So is an order."""
    return layout.size > 0 and not layout.reordered and layout.type in (*FLOAT_TYPES, *BLOCK_FORMATS)


def random_like(device: Device, layout: Layout, seed: int) -> Array:
    if layout.quantized:
        start, shape = 0, (layout.stored_rows, layout.shape[layout.packed_axis])
    else:
        start, end = _extent(layout)
        elements = ceil_div(end, ITEM_SIZES[layout.type])
        shape = (ceil_div(elements, ROW_ELEMENTS), min(elements, ROW_ELEMENTS))
    return _view(asarray(random_weights(layout.type, shape, seed, size=VALUE_SIZE), device=device), layout, start)


def empty_like(device: Device, layout: Layout) -> Array:
    start, end = _extent(layout)
    return _view(empty(end, "uint8", device=device), layout, start)


def clone(array: Array) -> Array:
    """A copy of the whole buffer behind `array`, viewed in the same way."""
    storage = empty(array._buffer.block.size, "uint8", device=array.device)
    copy_buffer(array, storage)
    return _view(storage, array._layout, array._offset)


def _extent(layout: Layout) -> tuple[int, int]:
    """Where the first element goes in a new buffer, and that buffer's size. Strides may be negative."""
    low, high = layout.byte_range()
    start = round_up(-low, VECTOR_BYTES) + layout.misalignment
    return start, start + high


def _view(storage: Array, layout: Layout, start: int) -> Array:
    return Array(storage.device, storage._buffer, layout, storage._offset + start)
