"""Defines an operator `vkgemm::NAME`, which eager mode calls and the compiler emits."""

from collections.abc import Callable
from functools import partial
from typing import Generic, NoReturn, ParamSpec, Protocol, TypeVar, cast

import torch
from torch import Tensor

from vkgemm.torch._compat import Kernel, OpOverload, schema_of
from vkgemm.torch._dispatch.dispatch_cache import can_bypass_autograd, is_unwatched, run_cached

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Gradients = tuple[Tensor | None, ...]

_library = torch.library.Library("vkgemm", "DEF")


class Context(Protocol):
    """What autograd keeps between the two passes of one call."""

    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Tensor, ...]  # None where None was saved
    numbers: tuple[object, ...]  # ours: the arguments that are no tensors

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...
    def mark_non_differentiable(self, *tensors: Tensor) -> None: ...
    def set_materialize_grads(self, value: bool) -> None: ...


def refuse_second_derivative(name: str) -> NoReturn:
    raise NotImplementedError(f"vkgemm's {name} has no second derivative; docs/pytorch.md has a way round")


class FusedOperator(Generic[Arguments, Result]):
    """`kernel` computes it, and may raise `UnsupportedError`. `fake` gives its results' layouts."""

    def __init__(self, schema: str, kernel: Callable[Arguments, Result], fake: Callable[..., Result]) -> None:
        self._name, self._kernel = _library.define(schema), kernel
        self._function: type[torch.autograd.Function] | None = None
        _library.impl(self._name, partial(run_cached, kernel), "PrivateUse1")
        torch.library.register_fake(f"vkgemm::{self._name}", fake, lib=_library)
        self.op: OpOverload = getattr(torch.ops.vkgemm, self._name).default

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        """`op(*args)`, without the dispatcher's cost where nothing else needs to see the call."""
        if not kwargs:
            if can_bypass_autograd(args):
                return run_cached(self._kernel, *args)
            if self._function and is_unwatched(args):
                return cast("Result", self._function.apply(*args))
        return cast("Result", self.op(*args, **kwargs))

    def set_backward(self, save: Kernel, gradients: Callable[..., Gradients]) -> None:
        """`save(context, result, *args)` keeps what `gradients(context, *dys)` needs for the first few arguments."""

        def forward(context: Context, *args: object) -> Result:
            result = run_cached(self._kernel, *args)
            save(context, result, *args)
            return result

        def backward(context: Context, *dys: Tensor) -> Gradients:
            count = len(context.needs_input_grad)
            return (*gradients(context, *dys), *[None] * count)[:count]

        def set_up(ctx: Context, inputs: tuple[object, ...], output: Result) -> None:
            save(ctx, output, *inputs)

        torch.library.register_autograd(f"vkgemm::{self._name}", backward, setup_context=set_up, lib=_library)
        passes = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        self._function = type(self._name.title().replace("_", ""), (torch.autograd.Function,), passes)

    def set_backward_kernel(self, kernel: Callable[..., list[Tensor]], fake: Callable[..., list[Tensor]]) -> None:
        """For an operator that gives a result and its statistics, and whose backward pass is fused too.

        `kernel` takes the result's gradient, both of those, and the arguments. `fake` takes only the arguments.
        """
        parameters = str(schema_of(self.op)).partition("(")[2].partition(") ->")[0]
        schema = f"{self._name}_backward(Tensor dy, Tensor result, Tensor statistics, {parameters}) -> Tensor[]"
        backward: FusedOperator[..., list[Tensor]] = FusedOperator(schema, kernel, lambda *args: fake(*args[3:]))

        def save(context: Context, results: tuple[Tensor, Tensor], *args: object) -> None:
            context.mark_non_differentiable(results[1])
            context.set_materialize_grads(False)
            context.save_for_backward(*results, *(each if isinstance(each, Tensor) else None for each in args))
            context.numbers = (None, None, *(None if isinstance(each, Tensor) else each for each in args))

        def gradients(context: Context, dy: Tensor | None, _: None) -> Gradients:
            saved = zip(context.saved_tensors, context.numbers, strict=True)
            return (
                () if dy is None else tuple(backward(dy, *(number if each is None else each for each, number in saved)))
            )

        def refuse(*_: object) -> None:
            refuse_second_derivative(self._name)

        self.set_backward(save, gradients)
        torch.library.register_autograd(backward.op, refuse, lib=_library)
