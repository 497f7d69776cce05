"""ATen's operators, in tables by family."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

import torch

from vkgemm.torch._compat import OpOverload, backend_operators, is_dense, operator
from vkgemm.torch._dispatch.pointwise import run_pointwise
from vkgemm.torch._dispatch.registry import BOTH_SIDES_OF_AUTOGRAD, Way, register_kernel, register_way, run_steps
from vkgemm.torch._dispatch.runners import run_function, run_mutator
from vkgemm.torch._dispatch.signatures import Args, Kwargs, Signature
from vkgemm.torch._ops.channel_norms import CHANNEL_NORMS
from vkgemm.torch._ops.complex import COMPLEX
from vkgemm.torch._ops.composed import COMPOSED
from vkgemm.torch._ops.convolution import CONVOLUTION, CONVOLUTION_BACKWARD
from vkgemm.torch._ops.functions import FUNCTIONS
from vkgemm.torch._ops.indexing import MUTATORS, READERS, with_integer_indices
from vkgemm.torch._ops.memory import MEMORY
from vkgemm.torch._ops.norms import NORMS
from vkgemm.torch._ops.optimizers import OPTIMIZERS
from vkgemm.torch._ops.pointwise import POINTWISE
from vkgemm.torch._ops.random import DRAWS
from vkgemm.torch._ops.recurrent import CELLS
from vkgemm.torch._ops.windows import WINDOWED

Row = TypeVar("Row")


def _ways(run: Callable[[Row, Signature, Args, Kwargs], object], table: Mapping[str, Row]) -> dict[str, Way]:
    return {name: partial(run, row) for name, row in table.items()}


# A row by family serves every overload and form of an operator. One by name serves only that, and comes first.
_BY_FAMILY = _ways(run_pointwise, POINTWISE) | _ways(run_function, FUNCTIONS | READERS | NORMS)
_BY_FAMILY |= _ways(run_function, CHANNEL_NORMS | CONVOLUTION_BACKWARD | WINDOWED)
_BY_FAMILY |= _ways(run_mutator, MUTATORS)
_BY_FAMILY |= {name: partial(with_integer_indices, _BY_FAMILY[name]) for name in ("index", "_index_put_impl")}
_BY_NAME = _ways(run_steps, COMPOSED | CONVOLUTION | OPTIMIZERS) | _ways(run_mutator, DRAWS)
# PyTorch's kernels for these serve every device, and then refuse any that they do not know.
_CHECK_THEIR_DEVICE = ("mode.values",)


def is_in_a_table(op: OpOverload) -> bool:
    return _way_of(Signature(op)) is not None


def _way_of(signature: Signature) -> Way | None:
    return _BY_NAME.get(signature.name) or _BY_FAMILY.get(signature.family)


def register_operators() -> None:
    for name, kernel in MEMORY.items():
        register_kernel(name, kernel)
    for op in dict.fromkeys(
        (*backend_operators(is_in_a_table), *map(operator, (*_BY_NAME, *CONVOLUTION_BACKWARD, *_CHECK_THEIR_DEVICE)))
    ):
        signature = Signature(op)
        if signature.name not in MEMORY and not op.is_view:
            # No step of an optimizer is like an earlier one, until its rate is on the device.
            register_way(signature, _way_of(signature), signature.name not in OPTIMIZERS, COMPLEX.get(signature.name))
    for name, steps in CELLS.items():
        register_kernel(name, steps, *BOTH_SIDES_OF_AUTOGRAD)
    # Otherwise `Module.to` makes new parameters, which unties tied weights and leaves an optimizer the old ones.
    register_kernel("_has_compatible_shallow_copy_type", lambda *two: all(map(is_dense, two)), *BOTH_SIDES_OF_AUTOGRAD)
    # PyTorch would resolve either mark with a copy, for every copy.
    register_kernel("_copy_from", torch.library.fallthrough_kernel, "Conjugate", "Negative")
    # With a device present, a DataLoader pins its batches. Uploads go through our own buffers, so any memory serves.
    register_kernel("_pin_memory", lambda tensor, device=None: tensor.clone(), "CPU")
