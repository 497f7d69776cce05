"""Logits that are computed only if something reads them, so that a loss can go through them a few rows at a time."""

from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor
from torch.nn import Linear

from vkgemm.torch._compat import NAME, OpOverload, Wrapper, call_in_full, map_tree, operator
from vkgemm.torch._device.tensors import is_ours
from vkgemm.torch._dispatch.dispatch_cache import is_unwatched
from vkgemm.torch._dispatch.signatures import Args, Kwargs, Signature, tensors_in
from vkgemm.torch._fused.operator import Context, Gradients

MOST_LOGITS = 1 << 26  # that a loss holds at once
WIDTH_PER_ROW = 4  # with fewer rows, a copy of the weights would take more memory than the logits
# What models do to their logits before the loss: scales, soft caps and casts.
_STEPS = set(map(operator, ("mul.Tensor", "div.Tensor", "tanh", "_to_copy")))
_ALIASES = set(map(operator, ("detach", "alias")))


@dataclass
class Recipe:
    """Its tensors are in autograd's graph."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    steps: tuple[tuple[OpOverload, Args, Kwargs], ...] = ()
    values: Tensor | None = None  # once they have been read, after which they may have been written too

    def logits_of(self, hidden: Tensor) -> Tensor:
        with torch.autocast(NAME, enabled=False):
            logits = torch.nn.functional.linear(hidden, self.weight, self.bias)
            for op, args, kwargs in self.steps:
                logits = op(logits, *args, **kwargs)
        return logits


class LazyLogits(Wrapper):
    recipe: Recipe

    @staticmethod
    def of(recipe: Recipe, dtype: torch.dtype) -> "LazyLogits":
        shape = (*recipe.hidden.shape[:-1], len(recipe.weight))
        logits = LazyLogits.like(torch.empty(shape, dtype=dtype, device="meta"), recipe.hidden.device)
        logits.recipe = recipe
        return logits

    def computed(self) -> Tensor:
        if self.recipe.values is None:
            with torch.inference_mode(False), torch.no_grad():
                self.recipe.values = self.recipe.logits_of(self.recipe.hidden)
        return self.recipe.values

    def tolist(self) -> list[object]:
        return self.computed().tolist()

    def numpy(self, *, force: bool = False) -> object:  # type: ignore[override]
        return self.computed().numpy(force=force)

    def __reduce_ex__(self, protocol: object) -> str | tuple[object, ...]:
        reduced: tuple[object, ...] = self.computed().__reduce_ex__(protocol)
        return reduced

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.computed())

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        first, kwargs = args[0], kwargs or {}
        if isinstance(first, cls) and op in _ALIASES:
            return cls.of(first.recipe, first.dtype)
        if isinstance(first, cls) and op in _STEPS and first.recipe.values is None and not tensors_in(args[1:]):
            dtype = cast(torch.dtype, kwargs.get("dtype", first.dtype))
            if dtype in (first.dtype, torch.float32) and kwargs.get("device", first.device) == first.device:
                return cls.of(replace(first.recipe, steps=(*first.recipe.steps, (op, args[1:], kwargs))), dtype)
        args, kwargs = map_tree(lambda each: each.computed() if isinstance(each, cls) else each, (args, kwargs))
        result = op(*args, **kwargs)
        return first if Signature(op).is_in_place else result


class _Head(torch.autograd.Function):
    """For whatever uses the logits themselves."""

    @staticmethod
    def forward(context: Context, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> LazyLogits:
        context.save_for_backward(hidden, weight)
        return LazyLogits.of(Recipe(hidden, weight, bias), hidden.dtype)

    @staticmethod
    def backward(context: Context, dy: Tensor) -> Gradients:
        (hidden, weight), (wants_hidden, wants_weight, wants_bias) = context.saved_tensors, context.needs_input_grad
        rows = dy.reshape(-1, len(weight))
        return (
            (rows @ weight).view(hidden.shape) if wants_hidden else None,
            rows.T @ hidden.reshape(len(rows), -1) if wants_weight else None,
            rows.sum(0) if wants_bias else None,
        )


def lazy_head(head: Linear, /, *args: Tensor, **kwargs: object) -> object:
    """The way of a model's output layer. Only many logits with gradients are lazy."""
    if not (torch.is_grad_enabled() and len(args) == 1 and not kwargs and _gains(head, args[0])):
        return call_in_full(head, *args, **kwargs)
    dtype = torch.get_autocast_dtype(NAME) if torch.is_autocast_enabled(NAME) else args[0].dtype
    # An optimizer may change the parameters before anyone reads the logits.
    weight, bias = (
        None if each is None else each.to(dtype, copy=each.requires_grad) for each in (head.weight, head.bias)
    )
    function: type[torch.autograd.Function] = _Head
    return function.apply(args[0].to(dtype), weight, bias)


def _gains(head: Linear, hidden: Tensor) -> bool:
    weight, rows = head.weight, hidden.shape[:-1].numel()
    if not (is_ours(hidden) and is_unwatched([hidden]) and (hidden.requires_grad or weight.requires_grad)):
        return False
    fits = (hidden.shape[-1:], hidden.device) == (weight.shape[1:], weight.device)
    fits = fits and (hidden.dtype == weight.dtype or torch.is_autocast_enabled(NAME))
    return (
        fits
        and rows * len(weight) > MOST_LOGITS
        and not (weight.requires_grad and WIDTH_PER_ROW * rows < weight.shape[1])
    )
