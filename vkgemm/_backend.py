"""The one door from `vkgemm.torch` and `vkgemm.transformers` into the core's private parts."""

from collections.abc import Callable
from operator import attrgetter

from vkgemm._core.dtypes import named_type
from vkgemm._core.warn import warn
from vkgemm._engine.array import Array, allocate
from vkgemm._engine.device import Device, opened_default
from vkgemm._engine.discovery import other_gpus
from vkgemm._engine.graph_cache import CachedGraph, GraphCache
from vkgemm._engine.host_memory import host_room, is_in_host, moved_to_host
from vkgemm._engine.relay import hand_over
from vkgemm._engine.routine import ForeignBufferError, Routine, Start
from vkgemm._engine.services import Changes, free_bytes, is_capturing, may_replace, most_in_use, read_later, trim_pool
from vkgemm._engine.split_array import SplitArray
from vkgemm._engine.stowed import Stowed
from vkgemm._engine.trace import Trace, forbid_repeats, traced, untraced
from vkgemm._ops.attention_backward import training_attention
from vkgemm._ops.call import describe
from vkgemm._ops.delta_backward import Operands as DeltaOperands
from vkgemm._ops.delta_backward import gated_delta_rule_backward
from vkgemm._ops.general.along_lines import norm_backward
from vkgemm._ops.general.creation import filled, positions
from vkgemm._ops.general.expression import Deferred, defer
from vkgemm._ops.heads import HeadSteps
from vkgemm._ops.join_weights import joined_weights
from vkgemm._ops.kv_cache import KVCache, kv_type
from vkgemm._ops.pages import Pages
from vkgemm._ops.quantize import quantize_array
from vkgemm._ops.sampling import checked_option
from vkgemm._ops.windows import batch_norm, gradient_of
from vkgemm._plan.attention.batch import LEAST_PAGE, is_page_size
from vkgemm._plan.checks import broadcasts_to
from vkgemm._plan.column_order import order_offset
from vkgemm._plan.layout import VECTOR_BYTES, Layout, Shape, contiguous, contiguous_strides
from vkgemm._plan.paths import byte_products_obstacle
from vkgemm._plan.plan import ceil_div, next_power_of_two, round_up
from vkgemm._plan.recurrent.scan import LONGEST_LINE
from vkgemm._plan.rowwise.elementwise import LARGEST_EPS
from vkgemm._plan.rowwise.rotate import can_rotate
from vkgemm._plan.rowwise.router import MOST_EXPERTS
from vkgemm._plan.windows.resize import LONGEST_AXIS
from vkgemm._weights.gguf.messages import quote
from vkgemm._weights.gguf.model import GGUFModel
from vkgemm._weights.gguf.shards import shard_names
from vkgemm._weights.quantized import regrouped_rows, share_order
from vkgemm.random import Generator

__all__ = [
    "LARGEST_EPS",
    "LEAST_PAGE",
    "LONGEST_AXIS",
    "LONGEST_LINE",
    "MOST_EXPERTS",
    "VECTOR_BYTES",
    "CachedGraph",
    "Changes",
    "Deferred",
    "DeltaOperands",
    "ForeignBufferError",
    "GGUFModel",
    "GraphCache",
    "HeadSteps",
    "Pages",
    "Routine",
    "Shape",
    "SplitArray",
    "Start",
    "Stowed",
    "Trace",
    "allocate_bytes",
    "as_stored",
    "batch_norm",
    "blank_like",
    "broadcasts_to",
    "byte_products_obstacle",
    "can_rotate",
    "ceil_div",
    "checked_option",
    "column_order",
    "contiguous_strides",
    "defer",
    "describe",
    "fill_below",
    "filled",
    "forbid_repeats",
    "free_bytes",
    "gated_delta_rule_backward",
    "gradient_of",
    "hand_over",
    "host_room",
    "is_capturing",
    "is_in_host",
    "is_page_size",
    "joined_weights",
    "keep_lengths_in",
    "kv_type",
    "layout_key",
    "may_replace",
    "most_in_use",
    "moved_to_host",
    "named_type",
    "next_power_of_two",
    "norm_backward",
    "opened_default",
    "other_gpus",
    "positions",
    "quantize_array",
    "quote",
    "read_later",
    "regrouped_rows",
    "round_up",
    "shard_names",
    "share_buffer",
    "share_order",
    "start_of",
    "strided_view",
    "strides_of",
    "traced",
    "training_attention",
    "trim_pool",
    "untraced",
    "warn",
]

# An array's buffer, and its offset there in bytes. It is no function, since every eager operator calls it.
start_of: Callable[[Array], Start] = attrgetter("_buffer", "_offset")


def share_buffer(one: Array, other: Array) -> bool:
    return one._buffer is other._buffer


def strides_of(array: Array) -> Shape:
    """An array's strides, in elements."""
    return array._layout.strides


def layout_key(array: Array) -> tuple[type[Array], Layout]:
    """All that a plan depends on in an array."""
    return type(array), array._layout


def strided_view(whole: Array, offset: int, format: str, shape: Shape, strides: Shape) -> Array:
    """An array that starts `offset` bytes into another. Nothing checks that it ends inside the buffer."""
    offset += whole._offset
    return Array(whole._device, whole._buffer, Layout(format, shape, strides, offset % VECTOR_BYTES), offset)


def column_order(weights: Array) -> Array | None:
    """Which column each stored one is, or None if they are in order."""
    if type(weights) is not Array or not (layout := weights._layout).reordered:
        return None
    return strided_view(weights, order_offset(layout), "I32", (layout.shape[layout.packed_axis],), (1,))


def as_stored(weights: Array) -> Array:
    """A view of weights with their columns as they are stored."""
    return Array(weights._device, weights._buffer, weights._layout._replace(reordered=False), weights._offset)


def allocate_bytes(device: Device, count: int) -> Array:
    """Unset memory. Unlike `empty`'s, it belongs to the graph that this thread is capturing."""
    return allocate(device, contiguous("U8", (count,)))


def blank_like(array: Array) -> Array:
    """A contiguous array of its shape and type, in such memory."""
    return allocate(array._device, contiguous(array.format, array.shape))


def fill_below(stream: Generator, out: Array, p: Array | float) -> None:
    """`out[...] = stream.random(out.shape) < p`, in one dispatch."""
    stream._fill_below(out, p)


def keep_lengths_in(cache: KVCache, lengths: Array) -> None:
    """Make a cache count its tokens in a view of the caller's array, so that one dispatch can set many caches'."""
    cache._lengths = lengths
