"""Gives each operator its kernel: a row of our tables, or else PyTorch's decomposition, or else the CPU."""

import threading
from functools import partial
from typing import Any

import torch

import vkgemm as vg
from vkgemm.torch import _compat as _internals
from vkgemm.torch._compat import Kernel, operator
from vkgemm.torch._device.random import DRAWS
from vkgemm.torch._device.tensors import DTYPES
from vkgemm.torch._dispatch.dispatch_cache import run_shortcut
from vkgemm.torch._dispatch.fallback import run_on_cpu
from vkgemm.torch._dispatch.pointwise import run_pointwise
from vkgemm.torch._dispatch.runners import REFUSALS, run_function, run_mutator
from vkgemm.torch._dispatch.signatures import Signature, flattened
from vkgemm.torch._fused.composites import WHOLE, run_whole
from vkgemm.torch._ops import memory as _memory
from vkgemm.torch._ops.composed import COMPOSED
from vkgemm.torch._ops.functions import FUNCTIONS
from vkgemm.torch._ops.indexing import MUTATORS, READERS
from vkgemm.torch._ops.norms import NORMS
from vkgemm.torch._ops.optimizers import OPTIMIZERS
from vkgemm.torch._ops.pointwise import POINTWISE
from vkgemm.torch._ops.recurrent import CELLS
from vkgemm.torch._ops.windows import WINDOWED

# By an operator's family.
_TABLES: tuple[tuple[dict[str, Any], Kernel], ...] = (
    (POINTWISE, run_pointwise),
    (FUNCTIONS | READERS | NORMS, run_function),
    (MUTATORS, run_mutator),
)
# By its full name. These call other operators.
_IN_STEPS = COMPOSED | WINDOWED | OPTIMIZERS
# PyTorch's kernels for these serve every device, and then refuse any that they do not know.
_CHECK_THEIR_DEVICE = ("mode.values",)

_library = torch.library.Library("aten", "IMPL")  # its kernels last as long as it does
_running = threading.local()


def register_operators() -> None:
    for name, kernel in _memory.OPERATORS.items():
        _library.impl(name, kernel, "PrivateUse1")
    named = map(operator, (*_IN_STEPS, *_CHECK_THEIR_DEVICE))
    for op in dict.fromkeys((*_internals.backend_operators(is_in_a_table), *named)):
        signature = Signature(op)
        if signature.name not in _memory.OPERATORS and not op.is_view:
            _library.impl(signature.name, _kernel_of(signature), "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        for name, function in WHOLE.items():
            _library.impl(name, partial(run_whole, function, _internals.composite(operator(name))), key)
        for name, steps in CELLS.items():
            _library.impl(name, steps, key)
        # Otherwise `Module.to` makes new parameters, which unties tied weights and leaves an optimizer the old ones.
        _library.impl("_has_compatible_shallow_copy_type", lambda *both: all(map(_internals.is_dense, both)), key)
    # PyTorch would resolve either mark with a copy, for every copy.
    for key in ("Conjugate", "Negative"):
        _library.impl("_copy_from", torch.library.fallthrough_kernel, key)
    # With a device present, a DataLoader pins its batches. Uploads go through our own buffers, so any memory serves.
    _library.impl("_pin_memory", lambda tensor, device=None: tensor.clone(), "CPU")


def is_in_a_table(op: Any) -> bool:
    signature = Signature(op)
    return signature.name in (*DRAWS, *_IN_STEPS) or any(signature.family in table for table, _ in _TABLES)


def _kernel_of(signature: Signature) -> Kernel:
    way = _way_of(signature)
    kernel = partial(_dispatch, signature, way)
    if not way or signature.name in OPTIMIZERS or torch.Tag.nondeterministic_seeded in signature.op.tags:
        return kernel  # no call would be like an earlier one
    return partial(run_shortcut, kernel)


def _way_of(signature: Signature) -> Kernel | None:
    """It takes the arguments as a tuple and a dict."""
    family = signature.family
    if signature.name in DRAWS:
        return partial(run_mutator, DRAWS[signature.name], signature)
    for table, run in _TABLES:
        if family in table and signature.name not in _IN_STEPS:
            way = partial(run, table[family], signature)
            return partial(_with_integer_indices, way) if family in ("index", "_index_put_impl") else way
    steps = _IN_STEPS.get(signature.name) or _internals.decomposition_of(signature.op)
    return steps and partial(_decompose, steps, signature)


def _with_integer_indices(way: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Indices may be masks, and may be on the CPU."""
    x, indices, *rest = args
    integers: list[Any] = []
    for each in indices:
        is_mask = each is not None and each.dtype in (torch.bool, torch.uint8)
        if is_mask and (not each.ndim or each.shape != x.shape[len(integers) :][: each.ndim]):
            raise NotImplementedError  # the CPU has the error, and the rule for a mask with no axes
        integers += each.nonzero(as_tuple=True) if is_mask else [each]
    if x.is_cpu:
        raise NotImplementedError
    return way((x, [None if each is None else each.to(x.device) for each in integers], *rest), kwargs)


def _decompose(steps: Kernel, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Some decompositions end in the very operator that they are of."""
    running = vars(_running).setdefault("operators", set())
    if signature in running:
        raise NotImplementedError
    try:
        running.add(signature)
        with _internals.without_autocast():  # the operator has had its own casts, if it is to have any
            return steps(*args, **kwargs)
    finally:
        running.discard(signature)


def _is_computable(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.dtype in DTYPES or (value.is_cpu and not value.ndim and not value.is_complex())
    return value in DTYPES if isinstance(value, torch.dtype) else not isinstance(value, complex)


def _dispatch(signature: Signature, way: Kernel | None, /, *args: Any, **kwargs: Any) -> Any:
    try:
        if way and all(map(_is_computable, flattened(args, kwargs))):
            try:
                if (result := way(args, dict(kwargs))) is not NotImplemented:
                    return result
            except REFUSALS:
                pass
        return run_on_cpu(signature, args, kwargs)
    except vg.OutOfMemoryError as error:
        raise torch.OutOfMemoryError(str(error)) from None
