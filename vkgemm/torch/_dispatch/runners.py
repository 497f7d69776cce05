"""Runs a function of `Array`s as an operator.

The arguments have been checked by then, so the functions in the tables only compute. One that cannot raises
`NotImplementedError` or any of vkgemm's refusals, before it writes anything.
"""

from typing import Any

import torch

import vkgemm as vg
from vkgemm.torch._compat import NAME, Kernel
from vkgemm.torch._device.tensors import as_array, as_tensor, check_writable, converted, is_ours
from vkgemm.torch._dispatch.shape_inference import Expected, expected_of
from vkgemm.torch._dispatch.signatures import Signature, flattened

REFUSALS = (NotImplementedError, TypeError, ValueError, OverflowError, vg.UnsupportedError)


def operand_of(value: Any) -> Any:
    """PyTorch lets a CPU tensor with no axes stand for a number."""
    if isinstance(value, torch.Tensor):
        return value.item() if value.is_cpu else as_array(value)
    return [operand_of(each) for each in value] if isinstance(value, list | tuple) else value


def operands_of(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: operand_of(value) for name, value in kwargs.items()}


def targets_of(signature: Signature, expected: list[Expected], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The tensors that the call writes, at their new sizes. Those of `out=` are taken out of `kwargs`."""
    targets = [args[0]] if signature.is_in_place else [kwargs.pop(name) for name in signature.outs]
    for target, each in zip(targets, expected, strict=False):
        if not is_ours(target):
            raise RuntimeError(f"Expected all tensors to be on the same device, but found {NAME} and {target.device}")
        if target.shape != each.shape and signature.is_in_place:
            raise RuntimeError(f"output with shape {target.shape} doesn't match the broadcast shape {each.shape}")
        check_writable(target.resize_(each.shape) if target.shape != each.shape else target)
    return targets


def run_function(function: Kernel, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`function` gives arrays, each with the elements of a result in any shape, and of any type."""
    expected = expected_of(signature, args, kwargs)
    targets = targets_of(signature, expected, args, kwargs) or [None] * len(expected)
    if any(each and each.span for each in expected):
        operands = operand_of(args)
        found = function(*operands, **operands_of(kwargs))
        given = [each._buffer for each in flattened(operands, {}) if isinstance(each, vg.Array)]
        arrays = found if isinstance(found, tuple) else (found,)
        results = [_result(*each, given) for each in zip(arrays, expected, targets, strict=True)]
    else:
        results = [each and each.new() if to is None else to for each, to in zip(expected, targets, strict=True)]
    return results[0] if len(results) == 1 else tuple(results)


def _result(array: Any, expected: Expected | None, target: Any, given: list[Any]) -> Any:
    if expected is None:
        return None
    array = converted(array, expected.dtype).reshape(expected.shape)
    if target is None and array._buffer not in given and array._layout.strides == expected.stride:
        return as_tensor(array)
    target = expected.new() if target is None else target
    as_array(target).copy_from(array)
    return target


def run_mutator(function: Kernel, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`function` writes its first operand. For the other forms of the operator, that is a copy."""
    expected = expected_of(signature, args, kwargs)
    targets = targets_of(signature, expected, args, kwargs)
    result = args[0] if signature.is_in_place else expected[0].new().copy_(args[0])
    if result.numel():
        function(as_array(result), *operand_of(args[1:]), **operands_of(kwargs))
    return targets[0].copy_(result) if signature.outs else result
