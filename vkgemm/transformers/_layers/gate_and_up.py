"""Modules with gate and up as two weights, for files where those differ in format and so cannot be joined."""

from collections.abc import Callable, Iterable, Mapping
from typing import cast

import torch
from torch import Tensor
from torch.nn import Linear, Module, Parameter

from vkgemm.transformers._compat.expert_loop import sum_by_expert
from vkgemm.transformers._compat.layers import Experts
from vkgemm.transformers._layers.experts import _routed, can_route


class LinearApart(Module):
    """A linear layer with no bias, whose outputs are the gates and then the values."""

    def __init__(self, joined: Linear) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = (
            Linear(joined.in_features, joined.out_features // 2, False, "meta", joined.weight.dtype) for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.gate_proj(x), self.up_proj(x)], -1)


class ExpertsApart(Module):
    """Gated experts with no biases. Each weight is `[experts, n, k]`."""

    has_gate, has_bias, is_transposed = True, False, False

    def __init__(self, joined: Module) -> None:
        super().__init__()
        down = joined.get_parameter("down_proj").detach()
        down = down.mT if joined.is_transposed else down
        self.gate_proj, self.up_proj, self.down_proj = (
            Parameter(down.new_empty(each.shape)) for each in (down.mT, down.mT, down)
        )
        self.was_transposed = bool(joined.is_transposed)
        self.act_fn = cast(Callable[[Tensor], Tensor], joined.act_fn)

    def forward(self, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        """x is `[tokens, width]`, and ids and shares are `[tokens, chosen]`."""
        if not can_route(experts := cast(Experts, self), x):
            return sum_by_expert(self._one_expert, x, ids, shares)
        ids = ids.int()
        gates, values = (_routed(experts, name, x, ids, None) for name in ("gate_proj", "up_proj"))
        return _routed(experts, "down_proj", self.act_fn(gates) * values, ids, shares)

    def _one_expert(self, expert: int, x: Tensor) -> Tensor:
        gates, values = (torch.nn.functional.linear(x, each[expert]) for each in (self.gate_proj, self.up_proj))
        return torch.nn.functional.linear(self.act_fn(gates) * values, self.down_proj[expert])


def joined_state(model: Module, given: object = None) -> dict[str, Tensor]:
    """The model's `state_dict`, or the one given, under the names that its checkpoints have."""
    state = dict(model.state_dict() if given is None else cast(Mapping[str, Tensor], given))
    for name, module in model.named_modules():
        if isinstance(module, LinearApart):
            state[f"{name}.weight"] = torch.cat(
                [state.pop(f"{name}.{each}_proj.weight").cpu() for each in ("gate", "up")]
            )
        elif isinstance(module, ExpertsApart):
            gate, up, down = (state.pop(f"{name}.{each}_proj").cpu() for each in ("gate", "up", "down"))
            for own, weights in ("gate_up_proj", torch.cat([gate, up], 1)), ("down_proj", down):
                state[f"{name}.{own}"] = weights.mT.contiguous() if module.was_transposed else weights
    return state


def can_part(module: Module) -> bool:
    """Whether a module that joins gate and up has a counterpart here."""
    return module.bias is None if isinstance(module, Linear) else not module.has_bias


def part_gate_and_up(model: Module, names: Iterable[str]) -> None:
    """Replace these modules of a model that is on the meta device."""
    for name in names:
        module = model.get_submodule(name)
        model.set_submodule(name, LinearApart(module) if isinstance(module, Linear) else ExpertsApart(module))
