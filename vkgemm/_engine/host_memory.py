"""Weights that stay in the host's memory, where kernels read them over the bus."""

from vkgemm._engine.array import Array
from vkgemm._engine.device import Device
from vkgemm._engine.split_array import SplitArray


def host_room(device: Device) -> int:
    """The bytes that the driver would still map. The machine may have fewer free."""
    with device._lock:
        context = device._ready().context
        return context.host_bytes - context.host_pool.in_use


def is_in_host(weights: Array) -> bool:
    return weights._layout.in_host


def moved_to_host(weights: Array) -> Array:
    """A copy of the whole buffer behind them, with the same view of it."""
    layout, device = weights._layout._replace(in_host=True), weights.device
    if isinstance(weights, SplitArray):
        return SplitArray.of(device, layout, {first: moved_to_host(part) for first, part in weights.parts.items()})
    with device._lock:
        context, source = device._ready("moving weights to the host").context, weights._buffer.block
        buffer = context.host_pool.take(source.size, context.host_pool.arena, is_lasting=True)
        context.stream.copy_block(source, buffer.block)
        context.stream.flush()
    return Array(device, buffer, layout, weights._offset)
