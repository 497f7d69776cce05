"""Greedy and sampled decoding, with transformers' results.

Its own loop runs dozens of small operators a token, on tensors that grow, so that each must be planned anew. Here a
step's work keeps its shapes, and comes to a few cached calls.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import cast

import torch
from torch import Tensor
from transformers import (
    EosTokenCriteria,
    GenerationConfig,
    LogitsProcessorList,
    MaxLengthCriteria,
    PreTrainedModel,
    StoppingCriteriaList,
)

import vkgemm as vg
from vkgemm._backend import defer, next_power_of_two
from vkgemm.torch._compat import forward_hooks_of, has_function_modes
from vkgemm.torch._device.errors import with_torch_errors
from vkgemm.torch._device.tensors import as_array, as_tensor, is_ours
from vkgemm.torch._dispatch.dispatch_cache import is_unwatched, run_cached
from vkgemm.torch._eager.layers import is_as_written
from vkgemm.torch._eager.stop_check import Cache, LateStopCheck, Streamer
from vkgemm.transformers._compat import generation as theirs
from vkgemm.transformers._compat.generation import Arguments, CausalLMOutputWithPast, GenerateDecoderOnlyOutput
from vkgemm.transformers._generation.forward import Forward
from vkgemm.transformers._generation.parts import is_multimodal
from vkgemm.transformers._generation.step_inputs import is_idle
from vkgemm.transformers._generation.token_choice import TokenChoice

LEAST_ROOM = 256  # tokens in a row
_PLAIN_ARGUMENTS = {"cache", "use_cache", "logits_to_keep", "position_ids", "attention_mask"}


@with_torch_errors
def decode(
    model: PreTrainedModel,
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    streamer: Streamer | None,
    **arguments: object,
) -> object:
    """A `custom_generate`: it continues the ids `[batch, tokens]`. `arguments` are the model's."""
    config = generation_config
    are_ids_usual = is_ours(input_ids) and input_ids.numel() and input_ids.dtype == torch.int64
    is_watched = has_function_modes() or not is_unwatched([input_ids])
    if not are_ids_usual or is_watched or theirs.will_compile(model, config, arguments):
        parts = {"logits_processor": logits_processor, "stopping_criteria": stopping_criteria, "streamer": streamer}
        return theirs.run_own_loop(model, input_ids, generation_config=config, **parts, **arguments)

    scores: list[Tensor] | None = [] if config.return_dict_in_generate and config.output_scores else None
    logits: list[Tensor] | None = [] if config.return_dict_in_generate and config.output_logits else None
    rows = _Rows(input_ids, stopping_criteria, theirs.pad_token_of(config))
    choice = TokenChoice(logits_processor, bool(config.do_sample), logits, scores)
    outputs = theirs.prefill(model, input_ids, config, arguments)
    steps, cache = _Steps(model, arguments, rows), cast(Cache, outputs.get("cache"))
    outlives = bool(config.return_dict_in_generate) or theirs.is_users(cache)
    is_late = LateStopCheck.is_supported(cache, outlives, is_assistant=False)
    check = LateStopCheck(input_ids, stopping_criteria.max_length, cache, outlives, streamer, is_late)
    # The wait for one token comes once the next pass is queued. So the GPU stays busy, and yet no processor or
    # criterion sees a step past the end.
    is_quiet = streamer is None and not (choice.has_others or rows.has_others) and steps.is_plain
    with _unchanged(model) if is_quiet else nullcontext():
        while not check.catch_up():
            steps.note(outputs)
            rows.append(choice.choose(cast(Tensor, outputs.logits)[:, -1], rows.ids, rows.newest), scores)
            del outputs  # a prompt's may be large
            if check(rows.unfinished, rows.newest, rows.length):
                break
            outputs = steps.run()
    check.finish()
    if streamer is not None:
        streamer.end()
    sequences = rows.ids().clone()
    if not config.return_dict_in_generate:
        return sequences
    kept = {name: tuple(each) for name, each in (("scores", scores), ("logits", logits)) if each is not None}
    output_type: Callable[..., object] = GenerateDecoderOnlyOutput
    return output_type(sequences=sequences, cache=steps.arguments.get("cache"), **kept)


def _unchanged(model: PreTrainedModel) -> AbstractContextManager[None]:
    """Lets the layers skip their check for changes, unless a part round them has a hook, or is someone else's code."""
    base, others = model.base_model, [each for each in model.children() if each is not model.base_model]
    is_quiet = (
        is_as_written(model)
        and not any(forward_hooks_of(base))
        and all(is_as_written(part) for each in others for part in each.modules())
    )
    return base.forward.unchanged() if is_quiet and isinstance(base.forward, Forward) else nullcontext()


class _Rows:
    """Each row's tokens so far, and whether it goes on."""

    def __init__(self, prompt: Tensor, criteria: StoppingCriteriaList, pad: int | None) -> None:
        self._buffer, self.length = prompt, prompt.shape[1]  # the first token moves them to a buffer with room
        self.newest, self.unfinished = prompt[:, -1:], prompt.new_ones((len(prompt), 1), dtype=torch.bool)
        self._pad = pad if any(hasattr(each, "eos_token_id") for each in criteria) else None
        self._ends: list[int] = []
        self._limit: MaxLengthCriteria | None = None  # which the stop check applies
        self._others = StoppingCriteriaList()
        for each in criteria:
            if type(each) is EosTokenCriteria:
                self._ends += each.eos_token_id.flatten().tolist()
            elif type(each) is MaxLengthCriteria and each.max_length == criteria.max_length:
                self._limit = each
            else:
                self._others.append(each)
        self._end_ids = prompt.new_tensor(self._ends or [-1])

    @property
    def has_others(self) -> bool:
        """Whether a criterion runs as code of its own."""
        return bool(self._others)

    def ids(self) -> Tensor:
        return self._buffer[:, : self.length].contiguous()

    def append(self, tokens: Tensor, scores: list[Tensor] | None) -> None:
        """Adds tokens `[batch]`, or padding in the rows that have ended."""
        if self.length == self._buffer.shape[1]:
            room = max(next_power_of_two(self.length + 1), LEAST_ROOM)
            held, self._buffer = self._buffer, self._buffer.new_empty(len(tokens), room)
            self._buffer[:, : self.length] = held
        column = self._buffer[:, self.length]
        self.newest = run_cached(_append, tokens, column, self.unfinished, self._pad, self._end_ids)
        self.length += 1
        if self._limit and self.length - 1 == self._limit.max_position_embeddings:
            self._limit(cast(torch.LongTensor, self.ids()), None)  # for its warning
        if self._others:
            is_done = self._others(self.ids(), None if scores is None else tuple(scores))
            self.unfinished[:, 0].masked_fill_(is_done, False)


def _append(tokens: Tensor, column: Tensor, unfinished: Tensor, pad: int | None, ends: Tensor) -> Tensor:
    """Writes the column, marks the rows that end with it, and gives its tokens as `[batch, 1]`."""
    goes_on, chosen = as_array(unfinished), defer(as_array(tokens)[:, None]).astype(vg.int64)
    newest = (chosen if pad is None else vg.where(defer(goes_on), chosen, pad)).evaluate()
    as_array(column)[...] = newest[:, 0]
    is_end = defer(newest) == defer(as_array(ends))
    if len(ends) > 1:
        is_end = defer(is_end.evaluate().any(1, keepdims=True))
    (defer(goes_on) & ~is_end).call(goes_on).run()
    return as_tensor(newest)


class _Steps:
    """Calls the model on the newest tokens."""

    def __init__(self, model: PreTrainedModel, arguments: Arguments, rows: _Rows) -> None:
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
