"""Defines an operator of ours with its backward pass, which autograd and the compiler then know."""

from functools import partial
from typing import Any

import torch

from vkgemm.torch._compat import Kernel
from vkgemm.torch._dispatch.dispatch_cache import run_shortcut

_library = torch.library.Library("vkgemm", "DEF")


def define(
    name: str, parameters: str, forward: Kernel, blanks: Kernel, backward: Kernel, blank_gradients: Kernel
) -> Any:
    """`forward` gives a result and its statistics, and `blanks` their shapes.

    `backward` takes the result's gradient, both of those, and the arguments. It gives the gradients of the first few
    arguments, and `blank_gradients` their layouts.
    """
    operator = define_without_gradient(f"{name}({parameters}) -> (Tensor, Tensor)", forward, blanks)
    backward_operator = define_without_gradient(
        f"{name}_backward(Tensor dy, Tensor result, Tensor statistics, {parameters}) -> Tensor[]",
        backward,
        lambda dy, result, statistics, *args: blank_gradients(*args),
    )

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, Any]) -> None:
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*output, *(each if isinstance(each, torch.Tensor) else None for each in inputs))
        ctx.others = [None, None, *(None if isinstance(each, torch.Tensor) else each for each in inputs)]

    def gradients(ctx: Any, dy: Any, _: Any) -> tuple[Any, ...]:
        saved = [other if each is None else each for each, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
        found = [] if dy is None else backward_operator(dy, *saved)
        return *found, *[None] * (len(saved) - 2 - len(found))

    def refuse(ctx: Any, *_: Any) -> None:
        raise NotImplementedError(f"vkgemm's {name} has no second derivative; docs/pytorch.md has a way round that")

    torch.library.register_autograd(f"vkgemm::{name}", gradients, setup_context=save, lib=_library)
    torch.library.register_autograd(f"vkgemm::{name}_backward", refuse, lib=_library)
    return operator


def define_without_gradient(schema: str, kernel: Kernel, blanks: Kernel) -> Any:
    name = _library.define(schema)
    _library.impl(name, partial(run_shortcut, kernel), "PrivateUse1")
    torch.library.register_fake(f"vkgemm::{name}", blanks, lib=_library)
    return getattr(torch.ops.vkgemm, name).default
