"""Llama 4's layers of experts, on the interface that other models' have. Its own run every expert on every token."""

import torch
from torch import Tensor
from transformers import Llama4TextConfig
from transformers.integrations.moe import use_experts_implementation
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts, Llama4TextMoe

from vkgemm.transformers._compat.expert_loop import sum_by_expert


@use_experts_implementation(is_transposed=True)
class RoutedExperts(Llama4TextExperts):
    def forward(self, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:  # type: ignore[override]
        """x is `[tokens, width]`, and ids and shares are `[tokens, chosen]`."""
        return sum_by_expert(self._one_expert, x, ids, shares)

    def _one_expert(self, expert: int, x: Tensor) -> Tensor:
        gates, values = (x @ self.gate_up_proj[expert]).chunk(2, -1)
        hidden: Tensor = self.act_fn(gates) * values
        return hidden @ self.down_proj[expert]


class RoutedMoe(Llama4TextMoe):
    def __init__(self, config: Llama4TextConfig) -> None:
        super().__init__(config)  # type: ignore[no-untyped-call]
        self.experts = RoutedExperts(config)

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.reshape(-1, self.hidden_dim)
        logits = torch.nn.Linear.forward(self.router, x)
        scores, ids = logits.topk(self.top_k)
        # A score scales the expert's input, so each choice is a token of its own.
        inputs = (x[:, None] * scores.float().sigmoid().to(x.dtype)[..., None]).flatten(0, 1)
        outputs = self.experts(inputs, ids.reshape(-1, 1), x.new_ones(len(inputs), 1))
        return self.shared_expert(x) + outputs.view(len(x), self.top_k, -1).sum(1), logits


def route_experts(model: torch.nn.Module) -> None:
    """Replace those layers in a model that is on the meta device."""
    for name, module in list(model.named_modules()):
        if type(module) is Llama4TextMoe:
            with torch.device("meta"):
                routed = RoutedMoe(module.shared_expert.config)
            model.set_submodule(name, routed.to(module.router.weight.dtype))
