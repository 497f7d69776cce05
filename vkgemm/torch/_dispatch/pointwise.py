"""Runs an elementwise operator as one chain of steps, or adds it to a longer one."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

import vkgemm as vg
from vkgemm._ops.general.expression import Deferred, defer
from vkgemm.torch._compat import Kernel, promoted_dtype
from vkgemm.torch._device.tensors import as_array, converted
from vkgemm.torch._dispatch.runners import operand_of, operands_of, targets_of
from vkgemm.torch._dispatch.shape_inference import expected_of
from vkgemm.torch._dispatch.signatures import Signature


class Pointwise(NamedTuple):
    """The function's operands are its positional-only parameters, which get one type."""

    function: Kernel
    widens: bool = True  # 16-bit floats become float32, so that only the result is rounded
    conditions: tuple[int, ...] = ()  # the operands that keep their own type

    def working_dtype(self, args: Sequence[Any]) -> Any:
        operands = enumerate(args[: self.function.__code__.co_posonlyargcount])
        dtype = _promoted(*(_kind(each) for place, each in operands if place not in self.conditions))
        return torch.float32 if self.widens and dtype.is_floating_point else dtype

    def chain(self, dtype: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Deferred:
        """Each of `args` may be a tensor, or a chain so far."""
        operands = operand_of(args)
        for place, value in enumerate(operands[: self.function.__code__.co_posonlyargcount]):
            if isinstance(value, vg.Array | Deferred):
                value = defer(value) if isinstance(value, vg.Array) else value
                operands[place] = value if place in self.conditions else converted(value, dtype)
        chain = self.function(*operands, **operands_of(kwargs))
        if not isinstance(chain, Deferred):
            raise NotImplementedError  # every operand was a number
        return chain


CAST = Pointwise(lambda x, /, **_: x, widens=False)
_NUMBERS = {bool: False, int: 0, float: 0.0, torch.SymBool: False, torch.SymInt: 0, torch.SymFloat: 0.0}


def _kind(value: Any) -> Any:
    """All that promotion looks at."""
    return (value.dtype, bool(value.ndim)) if isinstance(value, torch.Tensor) else type(value)


def _promoted(*kinds: Any) -> Any:
    return _promoted_by_default(torch.get_default_dtype(), *kinds)


@functools.cache
def _promoted_by_default(default: Any, *kinds: Any) -> Any:
    numbers = [_NUMBERS[each] for each in kinds if each in _NUMBERS]
    tensors = [torch.empty((1,) * each[1], dtype=each[0], device="meta") for each in kinds if isinstance(each, tuple)]
    return promoted_dtype(*tensors, *numbers)


def run_pointwise(rule: Pointwise, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    expected = expected_of(signature, args, kwargs, sees_floats=False)
    (result,) = targets_of(signature, expected, args, kwargs) or [expected[0].new()]
    converted(rule.chain(rule.working_dtype(args), args, kwargs), result.dtype).call(as_array(result)).run()
    return result
