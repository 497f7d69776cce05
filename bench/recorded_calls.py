"""Records the calls of PyTorch's functions that a model makes, and makes each again by itself on a device."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

Call = Callable[[], object]


class Like:
    """A tensor's layout."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.stride, self.dtype = tuple(tensor.shape), tensor.stride(), tensor.dtype
        if self.dtype == torch.float64:  # diffusers' rope tables, which are float32 on our device
            self.dtype = torch.float32
        self.requires_grad, self.is_contiguous = tensor.requires_grad, tensor.is_contiguous()

    def __repr__(self) -> str:
        strides = "" if self.is_contiguous else f"@{list(self.stride)}"
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}{strides}{'*' * self.requires_grad}".replace(
            " ", ""
        )

    def on(self, device: str) -> Tensor:
        """Noise. Integers are small, since they may be indices."""
        span = 1 + sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        values = torch.rand(max(span, 1), device=device).mul_(1 if self.dtype.is_floating_point else 2).to(self.dtype)
        return values.as_strided(self.shape, self.stride)


class Recorded(NamedTuple):
    function: Callable[..., object]
    args: Sequence[object]
    kwargs: Mapping[str, object]
    is_view: bool = False  # so only its backward pass does any work

    def __str__(self) -> str:
        arguments = [*map(repr, self.args), *(f"{name}={each!r}" for name, each in self.kwargs.items())]
        return f"{self.function.__name__}({', '.join(arguments)})"

    def passes_on(self, device: str) -> dict[str, Call]:
        name, leaves = self.function.__name__, list[Tensor]()
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__")) or self.kwargs.get("inplace")

        def placed(value: object) -> object:
            if not isinstance(value, Like):
                return (
                    {torch.device("meta"): torch.device(device), torch.float64: torch.float32}.get(value, value)
                    if isinstance(value, torch.device | torch.dtype)
                    else value
                )
            tensor = value.on(device).requires_grad_(value.requires_grad and not writes)
            leaves.extend([tensor] * tensor.requires_grad)
            return tensor

        args, kwargs = tree_map(placed, (self.args, self.kwargs))
        passes: dict[str, Call] = {} if self.is_view else {"forward": lambda: self.function(*args, **kwargs)}
        results = [each for each in _tensors(self.function(*args, **kwargs)) if each.requires_grad] if leaves else []
        if results:
            dys = [torch.rand_like(each) for each in results]
            passes["backward"] = lambda: torch.autograd.grad(results, leaves, dys, retain_graph=True, allow_unused=True)
        return passes


def _tensors(tree: object) -> list[Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor)]


class Recorder(TorchFunctionMode):
    """For a model on the meta device, so that every device gets the same calls."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[str, Recorded] = {}
        self.counts = Counter[str]()

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        given = _tensors((args, kwargs))
        if func is Tensor.__bool__ and given[0].is_meta:
            return True  # transformers asks only whether a mask hides nothing
        versions = [each._version for each in given]
        like_args, like_kwargs = tree_map(
            lambda each: Like(each) if torch.is_tensor(each) and each.is_meta else each, (args, kwargs or {})
        )
        result = func(*args, **kwargs or {})
        made = [each for each in _tensors(result) if each.is_meta and not any(each is one for one in given)]
        has_written = versions != [each._version for each in given]
        storages = {each.untyped_storage() for each in given}  # `linear` gives a view too, but of a new product
        is_view = not has_written and all(each.untyped_storage() in storages for each in made)
        has_work = has_written or (made and not is_view) or any(each.requires_grad for each in made)
        if has_work and func.__name__ != "__get__" and all(each.is_meta or not each.ndim for each in given):
            call = Recorded(func, like_args, like_kwargs, is_view)
            self.calls[str(call)] = call
            self.counts[str(call)] += 1
        return result
