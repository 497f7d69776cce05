"""For operations that take several calls, and so must keep a host array's steps on the device."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

from vkgemm._engine.array import Array, upload
from vkgemm._engine.device import default_device
from vkgemm._engine.host import HostData
from vkgemm._ops.call import require

Options = ParamSpec("Options")


def takes_host_arrays(function: Callable[Concatenate[Array, Options], Any]) -> Callable[Concatenate[Any, Options], Any]:
    """A first argument from the host is uploaded, and the result then comes back."""

    @functools.wraps(function)
    def on_either(x: Any, /, *args: Options.args, **kwargs: Options.kwargs) -> Any:
        if isinstance(x, Array):
            return function(x, *args, **kwargs)
        require(function.__name__, x=x)
        return function(upload(default_device(), HostData(function.__name__, x)), *args, **kwargs).numpy()

    return on_either


def with_rank(op: str, x: Any) -> tuple[Any, int]:
    """An input for a `Call`, and its number of axes."""
    require(op, x=x)
    if isinstance(x, Array):
        return x, x.ndim
    host = HostData(op, x)
    return host, len(host.layout.shape)
