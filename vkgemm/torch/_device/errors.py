"""The two errors that cross from vkgemm into PyTorch's side: "not supported here", and running out of memory."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

import vkgemm as vg

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def require(condition: object, reason: str) -> None:
    """Raises the one exception that means "not supported here". Whoever catches it takes a slower way.

    `reason` says what is the case when the condition fails, for a user to read. Nothing may have been written yet.
    """
    if not condition:
        raise vg.UnsupportedError(reason)


def with_torch_errors(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes a full device raise PyTorch's error, which is the one that PyTorch's users catch."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except vg.OutOfMemoryError as error:
            raise torch.OutOfMemoryError(str(error)) from None

    return call
