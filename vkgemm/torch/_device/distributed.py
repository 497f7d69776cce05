"""The backend "vkgemm" of `torch.distributed`: Gloo, on host copies of our tensors."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from vkgemm.torch._compat import NAME, Receive, leaves, map_tree, schema_of, serve_receives, work_of
from vkgemm.torch._device.tensors import is_ours

BACKEND = "vkgemm"
# c10d's operators, by what they do with their first argument. They only read the others.
_IN_PLACE = ["allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_"]
_INTO_FIRST = ["allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_", "gather_"]
_INTO_FIRST += ["reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_", "scatter_"]
_INTO_FIRST += ["alltoall_", "alltoall_base_", "recv_", "recv_any_source_"]
_READING = ["send", "barrier"]

_library = torch.library.Library("c10d", "IMPL") if dist.is_available() else None
_blank_on_host = partial(torch.empty_like, device="cpu", memory_format=torch.contiguous_format)


def register_backend() -> None:
    if not (_library and dist.is_gloo_available()):
        return
    dist.Backend.register_backend(BACKEND, dist.ProcessGroupGloo, devices=["cpu", NAME])
    serve_receives(_receive)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that they replace PyTorch's, which would hand Gloo our made-up addresses
        for name in (*_IN_PLACE, *_INTO_FIRST, *_READING):
            _library.impl(name, partial(_staged, name), "PrivateUse1", allow_override=True)


def _receive(start: Callable[[list[torch.Tensor]], "dist.Work"], tensors: list[torch.Tensor]) -> Receive:
    """A receive does not wait, since its sender may be waiting for this rank's next send."""
    hosts = list(map(_blank_on_host, tensors))
    return Receive(start(hosts), partial(_upload, tensors, hosts))


def _staged(name: str, first: object, *others: object) -> object:
    op = getattr(torch.ops.c10d, name).default
    staged = map_tree(_blank_on_host if name in _INTO_FIRST else _on_host, first)
    result = op(staged, *map_tree(_on_host, others))
    if name in _READING:
        return result
    dist.Work.unbox(result[1] if isinstance(result, tuple) else result).wait()
    _upload(first, staged)
    return (first, work_of(leaves(first))) if len(schema_of(op).returns) > 1 else work_of(leaves(first))


@torch.no_grad()
def _upload(targets: object, hosts: object) -> None:
    for target, host in zip(leaves(targets), leaves(hosts), strict=True):
        if isinstance(target, torch.Tensor) and isinstance(host, torch.Tensor):
            target.copy_(host)


def _on_host(value: object) -> object:
    return value.detach().cpu() if is_ours(value) else value
