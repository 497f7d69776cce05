"""The work objects of `torch.distributed`."""

from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from vkgemm.torch._compat.backend import NAME
from vkgemm.torch._compat.operators import Kernel, patch


def work_of(result: object) -> object:
    """What an operator of c10d gives to be waited for, when it has finished already."""
    future: torch.futures.Future[object] = torch.futures.Future()
    future.set_result(result)
    return vars(torch._C._distributed_c10d)["_create_work_from_future"](future).boxed()


class Receive:
    """Gloo's work of receiving into host tensors. Waiting for it also uploads them, or raises as it does."""

    def __init__(self, work: "dist.Work", upload: Callable[[], None]) -> None:
        self._work, self._uploads = work, [upload]

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        has_arrived = self._work.wait(timeout)
        while has_arrived and self._uploads:
            self._uploads.pop()()
        return has_arrived

    def __getattr__(self, name: str) -> object:
        return getattr(self._work, name)


def serve_receives(receive: Callable[..., Receive]) -> None:
    """Sends a group's receives on our device to `receive`, with the group's own method.

    A kernel in Python can give only finished work, or work that hides its error and its sender.
    """

    def served(method: Kernel) -> Kernel:
        def call(group: "dist.ProcessGroup", tensors: list[torch.Tensor], *args: object, **kwargs: object) -> object:
            if any(each.device.type == NAME for each in tensors):
                return receive(lambda hosts: method(group, hosts, *args, **kwargs), tensors)
            return method(group, tensors, *args, **kwargs)

        return call

    for name in ("recv", "recv_anysource"):
        patch(dist.ProcessGroup, name, served(getattr(dist.ProcessGroup, name)))
