"""Runs an elementwise operator as one chain of steps, or adds it to a longer one."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

import vkgemm as vg
from vkgemm._backend import Deferred, defer
from vkgemm.torch._compat import promoted_dtype
from vkgemm.torch._device.errors import require
from vkgemm.torch._device.tensors import as_array, converted
from vkgemm.torch._dispatch.runners import array_args, array_kwargs, targets_of
from vkgemm.torch._dispatch.shape_inference import infer_result
from vkgemm.torch._dispatch.signatures import Args, Kwargs, Signature

Term = Deferred | float  # an operand inside a chain
_Kind = tuple[torch.dtype, bool] | type  # all that promotion looks at: a tensor's dtype and whether it has axes
_NUMBERS: dict[_Kind, float] = {bool: False, int: 0, float: 0.0}
_NUMBERS |= {torch.SymBool: False, torch.SymInt: 0, torch.SymFloat: 0.0}


class Pointwise(NamedTuple):
    """A row of the table. The function's operands are its positional-only parameters, which get one type."""

    function: Callable[..., Term]
    widens: bool = True  # 16-bit floats become float32, so that only the result is rounded
    conditions: tuple[int, ...] = ()  # the operands that are bool whatever the others are
    takes: str = "bif"  # the kinds of type: bool, integers and floats

    def working_dtype(self, args: Args) -> torch.dtype:
        operands = enumerate(args[: self.function.__code__.co_posonlyargcount])
        kinds = (_kind(each) for place, each in operands if place not in self.conditions)
        dtype = _promoted(torch.get_default_dtype(), *kinds)
        return torch.float32 if self.widens and dtype.is_floating_point and dtype.itemsize < 4 else dtype

    def chain(self, dtype: torch.dtype, args: Args, kwargs: Kwargs) -> Deferred:
        """Each of `args` may be an array, or a chain so far."""
        kind = "f" if dtype.is_floating_point else "b" if dtype == torch.bool else "i"
        require(kind in self.takes, f"the device has no kernel for it in {dtype}")
        operands = list(args)
        for number in (each for each in (*args, *kwargs.values()) if type(each) is int and kind == "i"):
            require(torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max, f"{number} is outside {dtype}")
        for place, value in enumerate(operands[: self.function.__code__.co_posonlyargcount]):
            if isinstance(value, vg.Array | Deferred):
                value = defer(value) if isinstance(value, vg.Array) else value
                operands[place] = converted(value, torch.bool if place in self.conditions else dtype)
        require(any(isinstance(each, Deferred) for each in operands), "every operand is on the CPU")
        chain = self.function(*operands, **kwargs)
        assert isinstance(chain, Deferred)
        return chain


CAST = Pointwise(lambda x, /, **_: x, widens=False)


def _kind(value: object) -> _Kind:
    return (value.dtype, bool(value.ndim)) if isinstance(value, torch.Tensor) else type(value)


@functools.cache
def _promoted(default: torch.dtype, *kinds: _Kind) -> torch.dtype:
    """PyTorch's default dtype is only part of the cache's key."""
    numbers = [_NUMBERS[each] for each in kinds if each in _NUMBERS]
    tensors = [torch.empty((1,) * each[1], dtype=each[0], device="meta") for each in kinds if isinstance(each, tuple)]
    return promoted_dtype(*tensors, *numbers)


def run_pointwise(rule: Pointwise, signature: Signature, args: Args, kwargs: Kwargs) -> torch.Tensor:
    spec = infer_result(signature, args, kwargs, sees_floats=False)
    (result,) = targets_of(signature, [spec], args, kwargs) or [spec.new()]
    chain = rule.chain(rule.working_dtype(args), array_args(args), array_kwargs(signature, kwargs))
    converted(chain, result.dtype).call(as_array(result)).run()
    return result
