"""The calls of the model in `generate`, with the arguments that pass from one to the next."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

from vkgemm.transformers._compat import generation as theirs
from vkgemm.transformers._compat.generation import Arguments, CausalLMOutputWithPast
from vkgemm.transformers._generation.forward import Forward
from vkgemm.transformers._generation.parts import is_multimodal
from vkgemm.transformers._generation.rows import Rows
from vkgemm.transformers._generation.step_inputs import is_idle
from vkgemm.transformers._state.cache import adopt

_PLAIN_ARGUMENTS = {"cache", "use_cache", "logits_to_keep", "position_ids", "attention_mask"}


class ModelSteps:
    """Calls the model on the newest tokens."""

    def __init__(self, model: PreTrainedModel, arguments: Arguments, rows: Rows) -> None:
        self._model, self.arguments, self._rows = model, arguments, rows
        has_fixed_mask = getattr(arguments.get("cache"), "is_compileable", False)
        is_usual = arguments["use_cache"] and not has_fixed_mask and model.device == rows.newest.device
        self.is_plain = False
        # A prompt's images leave only the cache and the positions, which the first step's inputs then show.
        self._may_turn_plain = is_usual and is_multimodal(model.config) and theirs.has_usual_updates(model)
        if is_usual and theirs.has_usual_inputs(model) and not self._may_turn_plain:
            self._take_if_plain(arguments)

    def _take_if_plain(self, arguments: Arguments) -> None:
        config = self._model.config
        if all(is_idle(config, name, each) for name, each in arguments.items() if name not in _PLAIN_ARGUMENTS):
            plain = {name: each for name, each in arguments.items() if name in _PLAIN_ARGUMENTS and each is not None}
            self.arguments, self.is_plain = plain, True

    def note(self, outputs: CausalLMOutputWithPast) -> None:
        """Moves the arguments on, past the pass that gave these outputs."""
        if not self.is_plain:
            self.arguments = theirs.arguments_after(self._model, outputs, self.arguments)
            return
        if "cache" in outputs:
            self.arguments["cache"] = outputs["cache"]
        if isinstance(positions := self.arguments.get("position_ids"), Tensor):
            self.arguments["position_ids"] = (positions if positions.shape[-1] == 1 else positions[..., -1:]) + 1
        if isinstance(mask := self.arguments.get("attention_mask"), Tensor):
            self.arguments["attention_mask"] = torch.cat([mask, mask.new_ones(len(mask), 1)], 1)

    def run(self) -> CausalLMOutputWithPast:
        if not self.is_plain:
            prepare = cast(Callable[..., Arguments], self._model.prepare_inputs_for_generation)
            count = 1 if self.arguments["use_cache"] else None
            inputs = prepare(self._rows.ids(), next_sequence_length=count, **self.arguments)
            if self._may_turn_plain:
                self._may_turn_plain = False
                self._take_if_plain({name: each for name, each in inputs.items() if name != "input_ids"})
        if self.is_plain:
            inputs = {"input_ids": self._rows.newest, **self.arguments}
        return cast(CausalLMOutputWithPast, self._model(**inputs, return_dict=True))

    @property
    def is_bare(self) -> bool:
        """Whether the last step was a recorded one, which took only tokens and their positions."""
        cache = self.arguments.get("cache") if self.is_plain and "attention_mask" not in self.arguments else None
        layers = adopt(cache).values()
        return bool(layers) and all(each.is_replayed for each in layers)

    def run_tentatively(self, tokens: Tensor) -> Tensor:
        """The logits `[tokens, words]` of one row. `keep` must follow."""
        count, arguments = tokens.shape[1], dict(self.arguments)
        if isinstance(first := arguments.get("position_ids"), Tensor):
            arguments["position_ids"] = first + torch.arange(count, device=first.device)
        if "logits_to_keep" in arguments:
            arguments["logits_to_keep"] = count
        layers = adopt(arguments["cache"]).values()
        try:
            for each in layers:
                each.is_tentative = True
            return cast(Tensor, self._model(input_ids=tokens, **arguments, return_dict=True).logits[0])
        finally:
            for each in layers:
                each.is_tentative = False

    def keep(self, kept: int, given: int, forward: Forward) -> None:
        """Only the first so many of that step's tokens stay in the cache."""
        forward.take_back(adopt(self.arguments["cache"]), given - kept)
        if isinstance(first := self.arguments.get("position_ids"), Tensor):
            self.arguments["position_ids"] = first + kept
