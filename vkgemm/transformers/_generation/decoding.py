"""Greedy and sampled decoding, with transformers' results.

Its own loop runs dozens of small operators a token, on tensors that grow, so that each must be planned anew. Here a
step's work keeps its shapes, and comes to a few cached calls.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import cast

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedModel,
    StoppingCriteriaList,
)

from vkgemm.torch._compat import forward_hooks_of, has_function_modes
from vkgemm.torch._device.errors import with_torch_errors
from vkgemm.torch._device.tensors import is_ours
from vkgemm.torch._dispatch.dispatch_cache import is_unwatched
from vkgemm.torch._eager.layers import is_as_written
from vkgemm.torch._eager.library_code import has_library_forward, is_library_code
from vkgemm.torch._eager.stop_check import Cache, LateStopCheck, Streamer
from vkgemm.transformers._compat import generation as theirs
from vkgemm.transformers._compat.generation import GenerateDecoderOnlyOutput
from vkgemm.transformers._generation.drafts.drafts import Drafts
from vkgemm.transformers._generation.drafts.speculation import Speculation
from vkgemm.transformers._generation.forward import Forward
from vkgemm.transformers._generation.model_steps import ModelSteps
from vkgemm.transformers._generation.rows import Rows
from vkgemm.transformers._generation.token_choice import TokenChoice


@with_torch_errors
def decode(
    model: PreTrainedModel,
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    streamer: Streamer | None,
    drafts: Drafts | None,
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
    rows = Rows(input_ids, stopping_criteria, theirs.pad_token_of(config))
    choice, forward = TokenChoice(logits_processor, bool(config.do_sample), logits, scores), _quiet_forward(model)
    is_quiet, speculation = streamer is None and not (choice.has_others or rows.has_others), None
    # A processor of the user's may keep notes, so it must not see a draft that is then refused.
    if drafts and forward and len(input_ids) == 1 and not choice.has_others and rows.room > 2:
        streamer = speculation = Speculation(drafts, model, forward, input_ids, streamer)
    with ExitStack() as scopes:
        if forward and speculation and speculation.drafter.hidden is not None:
            scopes.enter_context(forward.keeping_hidden(speculation.drafter.hidden))
        outputs = theirs.prefill(model, input_ids, config, arguments)
        steps, cache = ModelSteps(model, arguments, rows), cast(Cache, outputs.get("cache"))
        outlives = bool(config.return_dict_in_generate) or theirs.is_users(cache)
        is_late = LateStopCheck.is_supported(cache, outlives, is_assistant=False)
        check = LateStopCheck(input_ids, stopping_criteria.max_length, cache, outlives, streamer, is_late)
        if forward and is_quiet and steps.is_plain:
            scopes.enter_context(forward.unchanged())
        # The wait for one token comes once the next pass is queued. So the GPU stays busy, and yet no processor or
        # criterion sees a step past the end.
        while not check.catch_up():
            steps.note(outputs)
            rows.append(choice.choose(cast(Tensor, outputs.logits)[:, -1], rows.ids, rows.newest), scores)
            del outputs  # a prompt's may be large
            if check(rows.unfinished, rows.newest, rows.length):
                break
            if (
                speculation
                and speculation.is_due(steps, rows)
                and (check.wait() or speculation.run(steps, rows, choice))
            ):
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


def _quiet_forward(model: PreTrainedModel) -> Forward | None:
    """That of the layers, unless a part round them has a hook, or is someone else's code."""
    base, others = model.base_model, [each for each in model.children() if each is not model.base_model]
    is_quiet = (
        _is_plain(model)
        and not any(forward_hooks_of(base))
        and all(_is_plain(part) for each in others for part in each.modules())
    )
    return base.forward if is_quiet and isinstance(base.forward, Forward) else None


def _is_plain(module: torch.nn.Module) -> bool:
    """accelerate wraps the `forward` of each part of a model that is on several devices."""
    wrapped = vars(module).get("forward")
    is_moved = wrapped is not None and is_library_code(wrapped) and not any(forward_hooks_of(module))
    return has_library_forward(type(module)) if is_moved else is_as_written(module)
