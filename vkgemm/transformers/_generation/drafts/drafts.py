"""What a loaded model drafts with, and what it has learned of that from call to call."""

from dataclasses import dataclass, field

import torch
from transformers import PreTrainedModel

from vkgemm.torch._device.devices import device_at, index_of
from vkgemm.transformers._generation.drafts.drafter import Drafter
from vkgemm.transformers._generation.drafts.lookup import Lookup
from vkgemm.transformers._generation.drafts.models import FromHead, FromSmallModel, Head, SmallModel
from vkgemm.transformers._generation.drafts.policy import Policy


@dataclass
class Drafts:
    helper: Head | SmallModel | None  # None looks them up in the context
    policy: Policy = field(default_factory=lambda: Policy(is_timed=True))

    def policy_on(self, device: torch.device) -> Policy:
        return Policy(is_timed=False) if device_at(index_of(device)).repeatable else self.policy

    def drafter_for(self, model: PreTrainedModel, tokens: list[int]) -> Drafter:
        if isinstance(self.helper, Head):
            return FromHead(tokens, model, self.helper)
        return Lookup(tokens) if self.helper is None else FromSmallModel(tokens, self.helper)
