"""PyTorch's dispatcher: its operators, their schemas, and their other kernels."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import TypeAlias, TypeVar

import torch
from torch import _decomp, _ops, _prims_common
from torch.utils import _pytree

Tree = TypeVar("Tree")
Kernel: TypeAlias = Callable[..., object]
OpOverload = _ops.OpOverload
KEYS = torch._C.DispatchKey

leaves: Callable[[object], list[object]] = _pytree.tree_leaves


def map_tree(function: Kernel, tree: Tree) -> Tree:
    """The same lists, tuples and dicts, with the function's result for each of their leaves."""
    mapped: Tree = _pytree.tree_map(function, tree)
    return mapped


def patch(owner: object, name: str, replacement: object) -> None:
    """Replaces another library's attribute. One that has gone is an error, where `setattr` would be silent."""
    getattr(owner, name)
    setattr(owner, name, replacement)


def wrap(owner: object, name: str, ours: Kernel) -> None:
    """Replaces another library's function or method with `ours`, which is given the usual one before its arguments."""
    usual = getattr(owner, name)
    setattr(owner, name, functools.wraps(usual)(lambda *args, **kwargs: ours(usual, *args, **kwargs)))


def operator(name: str) -> OpOverload:
    """ATen's operator of a name such as "add.Tensor"."""
    family, _, overload = name.partition(".")
    found: OpOverload = getattr(getattr(torch.ops.aten, family), overload or "default")
    return found


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def without_data(op: OpOverload) -> Callable[..., torch.Tensor]:
    """The CPU's kernel, for an operator that changes only sizes, strides or which storage a tensor has."""
    return functools.partial(op._handle.redispatch_boxed, torch._C.DispatchKeySet(KEYS.CPU))


def composite(op: OpOverload) -> Kernel:
    """PyTorch's own kernel in terms of other operators, which ours has replaced."""
    is_implicit = op.has_kernel_for_dispatch_key(KEYS.CompositeImplicitAutograd)
    key = KEYS.CompositeImplicitAutograd if is_implicit else KEYS.CompositeExplicitAutograd
    return functools.partial(op._op_dk, key)


def backend_operators(is_wanted: Callable[[OpOverload], bool]) -> Iterator[OpOverload]:
    """The operators that have a kernel for the CPU. One that has steps for other devices comes only if wanted."""
    has_kernel: Callable[..., bool] = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and has_kernel(name, "CPU"):
            op = operator(name.removeprefix("aten::"))
            if not has_kernel(name, "CompositeImplicitAutograd") or is_wanted(op):
                yield op


def decomposition_of(op: OpOverload) -> Kernel | None:
    """PyTorch's steps for an operator. A few are listed for an overload whose `grad_input=` they do not take."""
    steps = _decomp.decomposition_table.get(op)
    is_misfit = steps and op._overloadname == "grad_input" and "grad_input" not in inspect.signature(steps).parameters
    return None if is_misfit else steps


def promoted_dtype(*operands: torch.Tensor | float) -> torch.dtype:
    kind = _prims_common.ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
    return _prims_common.elementwise_dtypes(*operands, type_promotion_kind=kind)[1]
