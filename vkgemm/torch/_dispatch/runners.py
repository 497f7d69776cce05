"""Runs a function of `Array`s as an operator.

The arguments have been checked by then, so the functions in the tables only compute. One that cannot raises
`UnsupportedError`, before it writes anything.
"""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

import vkgemm as vg
from vkgemm._backend import share_buffer, strided_view, strides_of
from vkgemm.torch._compat import NAME, Kernel
from vkgemm.torch._device.errors import require
from vkgemm.torch._device.tensors import as_array, as_tensor, check_writable, converted, is_ours
from vkgemm.torch._dispatch.shape_inference import TensorSpec, infer_result, infer_results
from vkgemm.torch._dispatch.signatures import Args, Kwargs, Signature, flattened

ArrayFunction = Callable[..., vg.Array | tuple[vg.Array | None, ...]]


def _operand_of(value: object) -> object:
    if isinstance(value, Tensor):
        return value.item() if value.is_cpu else as_array(value)
    return array_args(value) if isinstance(value, list | tuple) else value


def array_args(args: Args) -> list[object]:
    """The arguments with arrays for their tensors. PyTorch lets a CPU tensor with no axes stand for a number."""
    return [_operand_of(each) for each in args]


def array_kwargs(signature: Signature, kwargs: Kwargs) -> dict[str, object]:
    """The same for keywords, without those of `out=`."""
    return {name: _operand_of(value) for name, value in kwargs.items() if name not in signature.outs}


def targets_of(signature: Signature, specs: Sequence[TensorSpec | None], args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The tensors that the call writes, at their new sizes."""
    targets = cast(list[Tensor], [args[0]] if signature.is_in_place else [kwargs[name] for name in signature.outs])
    for target, spec in zip(targets, specs, strict=False):
        if not is_ours(target):
            raise RuntimeError(f"Expected all tensors to be on the same device, but found {NAME} and {target.device}")
        if spec and target.shape != spec.shape:
            if signature.is_in_place:
                raise RuntimeError(f"output with shape {target.shape} doesn't match the broadcast shape {spec.shape}")
            target.resize_(spec.shape)
        check_writable(target)
    return targets


def run_function(function: ArrayFunction, signature: Signature, args: Args, kwargs: Kwargs) -> object:
    """`function` gives arrays, each with the elements of a result in any shape, and of any type."""
    specs = infer_results(signature, args, kwargs)
    require(all(map(is_ours, flattened(args[:1], {}))), "its first operand is on the CPU")
    targets: Sequence[Tensor | None] = targets_of(signature, specs, args, kwargs) or [None] * len(specs)
    if any(each and each.span for each in specs):
        operands = array_args(args)
        found = function(*operands, **array_kwargs(signature, kwargs))
        given = [each for each in flattened(operands, {}) if isinstance(each, vg.Array)]
        arrays = found if isinstance(found, tuple) else (found,)
        results = [_result(*each, given) for each in zip(arrays, specs, targets, strict=True)]
    else:
        results = [spec.new() if spec and to is None else to for spec, to in zip(specs, targets, strict=True)]
    return results[0] if len(results) == 1 else tuple(results)


def _result(
    array: vg.Array | None, spec: TensorSpec | None, target: Tensor | None, given: list[vg.Array]
) -> Tensor | None:
    if spec is None or array is None:
        return None
    array = converted(array, spec.dtype).reshape(spec.shape)
    lies_so = all(size == 1 or a == b for size, a, b in zip(spec.shape, strides_of(array), spec.stride, strict=True))
    if target is None and lies_so and not any(share_buffer(array, each) for each in given):
        return as_tensor(strided_view(array, 0, array.format, spec.shape, spec.stride))
    target = spec.new() if target is None else target
    as_array(target).copy_from(array)
    return target


def run_mutator(function: Kernel, signature: Signature, args: Args, kwargs: Kwargs) -> Tensor:
    """`function` writes its first operand. For the other forms of the operator, that is a copy."""
    spec, first = infer_result(signature, args, kwargs), cast(torch.Tensor, args[0])
    targets = targets_of(signature, [spec], args, kwargs)
    result = first if signature.is_in_place else spec.new().copy_(first)
    if result.numel():
        function(as_array(result), *array_args(args[1:]), **array_kwargs(signature, kwargs))
    return targets[0].copy_(result) if signature.outs else result
