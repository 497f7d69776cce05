"""Any operator that has no way on the device runs on the CPU, and says why once."""

import threading
from collections import Counter

import torch

from vkgemm._backend import forbid_repeats, warn
from vkgemm.torch._compat import NAME, map_tree
from vkgemm.torch._device.tensors import check_writable, empty_strided, is_ours, to_host, write_from_host
from vkgemm.torch._dispatch.signatures import Args, Kwargs, Signature, device_of

# They write their running statistics, though their schemas do not say so.
_SECRET_WRITES = {"native_batch_norm": slice(3, 5), "batch_norm_update_stats": slice(1, 3)}
_counts: Counter[str] = Counter()


class _Thread(threading.local):
    fallbacks = 0


this_thread = _Thread()


def fallbacks() -> Counter[str]:
    """How often each operator has run on the CPU."""
    return _counts.copy()


def run_on_cpu(signature: Signature, args: Args, kwargs: Kwargs, reason: str) -> object:
    forbid_repeats()
    device, name = device_of(args, kwargs), signature.short_name
    copies: dict[
        int, tuple[torch.Tensor, torch.Tensor]
    ] = {}  # by the identity of each tensor of ours: it, and its copy

    def on_host(value: object) -> object:
        if isinstance(value, torch.device) and value.type == NAME:
            return torch.device("cpu")
        if is_ours(value) and id(value) not in copies:
            copies[id(value)] = (value, torch.empty_like(value, device="cpu").copy_(to_host(value)))
        return copies[id(value)][1] if is_ours(value) else value

    def on_device(value: object) -> object:
        if not isinstance(value, torch.Tensor):
            return value
        if given := [tensor for tensor, copy in changed if copy is value]:
            return given[0]
        if any(value is tensor for tensor in written):  # one of the CPU's
            return value
        if value.layout != torch.strided or value.is_quantized:
            raise NotImplementedError(f"{signature.name} gives a sparse or quantized tensor, which {NAME} cannot hold")
        tensor = empty_strided(value.shape, torch.empty_like(value, device="meta").stride(), value.dtype, device)
        write_from_host(tensor, value)
        return tensor

    written = [*signature.written(args, kwargs), *args[_SECRET_WRITES.get(name, slice(0))]]
    result = signature.call(map_tree(on_host, args), map_tree(on_host, kwargs))
    if name not in _counts:
        warn(f"vkgemm: {name} ran on the CPU, which is slow: {reason}. vkgemm.torch.fallbacks() counts such calls")
    _counts[name] += 1
    this_thread.fallbacks += 1
    changed = [copies[id(tensor)] for tensor in written if is_ours(tensor)]
    for tensor, copy in changed:
        if tensor.shape != copy.shape:
            tensor.resize_(copy.shape)
        check_writable(tensor)
        write_from_host(tensor, copy)
    return map_tree(on_device, result)
