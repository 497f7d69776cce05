"""The backend "vkgemm" of `torch.distributed`: Gloo, on host copies of our tensors."""

import threading
import warnings
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from vkgemm.torch._compat import NAME, leaves, map_tree, schema_of, work_of
from vkgemm.torch._device.tensors import is_ours

BACKEND = "vkgemm"
# c10d's operators, by what they do with their first argument. They only read the others.
_IN_PLACE = ["allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_"]
_INTO_FIRST = ["allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_", "gather_"]
_INTO_FIRST += ["reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_", "scatter_"]
_INTO_FIRST += ["alltoall_", "alltoall_base_", "recv_", "recv_any_source_"]
_READING = ["send", "barrier"]

_library = torch.library.Library("c10d", "IMPL") if dist.is_available() else None


def register_backend() -> None:
    if not (_library and dist.is_gloo_available()):
        return
    dist.Backend.register_backend(BACKEND, dist.ProcessGroupGloo, devices=["cpu", NAME])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that they replace PyTorch's, which would hand Gloo our made-up addresses
        for name in (*_IN_PLACE, *_INTO_FIRST, *_READING):
            _library.impl(name, partial(_staged, name), "PrivateUse1", allow_override=True)


def _staged(name: str, first: Any, *others: Any) -> Any:
    op = getattr(torch.ops.c10d, name).default
    blank = partial(torch.empty_like, device="cpu", memory_format=torch.contiguous_format)
    staged = map_tree(blank if name in _INTO_FIRST else _on_host, first)
    result = op(staged, *map_tree(_on_host, others))
    if name in _READING:
        return result
    work = dist.Work.unbox(result[1] if isinstance(result, tuple) else result)

    def finish() -> Any:
        work.wait()
        with torch.no_grad():
            for ours, host in zip(leaves(first), leaves(staged), strict=True):
                ours.copy_(host)
        return leaves(first)

    if name == "recv_any_source_":  # only Gloo's own work knows the sender
        finish()
        return result
    done = torch.futures.Future()
    if name == "recv_":  # its sender may be waiting for this rank's next send
        threading.Thread(target=_settle, args=(done, finish), daemon=True).start()
    else:
        done.set_result(finish())
    return (first, work_of(done)) if len(schema_of(op).returns) > 1 else work_of(done)


def _settle(future: Any, finish: Any) -> None:
    try:
        future.set_result(finish())
    except RuntimeError as error:
        future.set_exception(error)


def _on_host(value: Any) -> Any:
    return value.detach().cpu() if is_ours(value) else value
