"""transformers' continuous batching on our pages. Its scheduler and its allocator of pages stay; we run each step.

Its own steps keep their block table for CUDA and XPU, and would gather every key and build a mask on any other device.
"""

import copy
import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import cast

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel

from vkgemm._backend import LEAST_PAGE, is_page_size, most_in_use, trim_pool
from vkgemm.torch._device.errors import require, with_torch_errors
from vkgemm.transformers._compat.batching import (
    FIRST_PAGE,
    Manager,
    Processor,
    RequestState,
    WorkloadHints,
    serve_manager,
)
from vkgemm.transformers._compat.models import can_choose_attention
from vkgemm.transformers._generation.forward import forward_of
from vkgemm.transformers._generation.paged_steps import GRAPH_BUDGET, PagedSteps
from vkgemm.transformers._generation.sampling import NEUTRAL, Sampler, options_in
from vkgemm.transformers._generation.slot_steps import MOST_TOKENS
from vkgemm.transformers._loading.memory_budget import ceiling_of
from vkgemm.transformers._serving.processor import StepProcessor, context_of, pages_for, try_step

MOST_REQUESTS = 128  # in a step
SHARES_OF_MEMORY = {"discrete": 0.9}  # of what is free. Other devices share theirs with the host
OTHER_SHARE = 0.25
_LAYER_TYPES = {"full_attention", "sliding_attention"}


def is_loaded(model: PreTrainedModel) -> bool:
    """Whether `load` made it, on one device and with our attention."""
    is_ours = forward_of(model) is not None and can_choose_attention(model)
    return is_ours and len({each.device for each in model.parameters()}) == 1


class BatchManager(Manager):
    """For a model that `load` did not make, it is transformers' own."""

    def __init__(
        self,
        model: PreTrainedModel,
        generation_config: GenerationConfig,
        continuous_batching_config: ContinuousBatchingConfig,
        workload_hints: WorkloadHints | None = None,
    ) -> None:
        self._loaded = model if is_loaded(model) else None
        start: Callable[..., None] = super().__init__
        config, hints = continuous_batching_config, workload_hints
        if not self._loaded:
            start(model, generation_config, config, hints)
            return
        if not is_page_size(config.page_size) or config.return_logprobs:
            raise ValueError(f"on vk, page_size must be a power of two from {LEAST_PAGE}, and return_logprobs false")
        others = set(getattr(model.config.get_text_config(), "layer_types", None) or ()) - _LAYER_TYPES
        require(not others, f"continuous batching takes no layers of the type {min(others, default='')}")
        self._most_tokens, self._share = config.max_batch_tokens or MOST_TOKENS, config.max_memory_percent
        asked = min(hints.num_requests, MOST_REQUESTS) if hints else 0
        self._most_requests = config.max_requests_per_batch or asked or MOST_REQUESTS
        self._context = context_of(model.config)
        self._longest = (hints.max_prompt_length + hints.max_generated_length if hints else 0) or self._context
        rest = copy.copy(generation_config)
        vars(rest).update(do_sample=False, repetition_penalty=None, suppress_tokens=None)
        start(model, rest, self._for_our_steps(config), hints)
        for each in self.logit_processor.logits_processor:
            warnings.warn(f"vkgemm: batched generation leaves out {type(each).__name__}", stacklevel=2)
        settings = {name: getattr(generation_config, name, None) for name in ("do_sample", *NEUTRAL)}
        self._sampler = Sampler(options_in(settings), config.seed, generation_config.suppress_tokens or ())
        vars(self)["logit_processor"] = self._sampler

    def _for_our_steps(self, config: ContinuousBatchingConfig) -> ContinuousBatchingConfig:
        """Without the options that describe transformers' own steps."""
        return dataclasses.replace(
            config,
            max_batch_tokens=self._most_tokens,
            max_requests_per_batch=self._most_requests,
            use_cuda_graph=False,
            use_async_batching=False,
            cpu_offload_space=0.0,
            default_compile_level=0,
            varlen_compile_config=None,
            decode_compile_config=None,
            per_request_processors=False,
        )

    def switch_to_cb_friendly_attn(self, *args: object, **kwargs: object) -> None:
        if not self._loaded:
            cast(Callable[..., None], super().switch_to_cb_friendly_attn)(*args, **kwargs)

    def check_request(self, ids: Sequence[object], max_new_tokens: object, **options: object) -> None:
        assert self._loaded
        words, context = cast(torch.Tensor, self._loaded.get_input_embeddings().weight).shape[0], self._context
        if not 0 < len(ids) < context:
            raise ValueError(f"the prompt has {len(ids):,} tokens, and the model takes from 1 to {context - 1:,}")
        if not all(isinstance(each, int) and 0 <= each < words for each in ids):
            raise ValueError(f"the prompt's tokens must be integers from 0 to {words - 1}")
        if not (max_new_tokens is None or (isinstance(max_new_tokens, int) and max_new_tokens > 0)):
            raise ValueError(f"the number of new tokens must be a positive integer, not {max_new_tokens!r}")
        self._sampler.check_kwargs(options)

    def add_request(
        self,
        input_ids: list[int],
        request_id: str | None = None,
        max_new_tokens: int | None = None,
        *args: object,
        **kwargs: object,
    ) -> str | None:
        if self._loaded:
            input_ids = input_ids.tolist() if hasattr(input_ids, "tolist") else input_ids
            max_new_tokens = self.generation_config.max_new_tokens if max_new_tokens is None else max_new_tokens
            try:
                self.check_request(input_ids, max_new_tokens)
            except ValueError as error:
                if request_id is None:
                    raise
                self.output_router.fail_and_deliver(RequestState(request_id, list(input_ids)), error)
                return request_id
            room = self._context - len(input_ids)
            max_new_tokens = min(max_new_tokens or room, room)
        add: Callable[..., str | None] = super().add_request
        return add(input_ids, request_id, max_new_tokens, *args, **kwargs)

    @with_torch_errors
    def new_processor(self) -> Processor | None:
        if not self._loaded:
            return None
        config = self.continuous_batching_config
        config.num_sectors = pages = config.num_sectors or config.num_blocks or self._pages_that_fit(self._loaded)
        steps = PagedSteps(self._loaded, pages + FIRST_PAGE, config.page_size, self._most_tokens)
        try_step(steps, 1, 1)  # so that a model that cannot be batched says so now
        return StepProcessor(self, steps, self._sampler, self._most_requests)

    def _pages_that_fit(self, model: PreTrainedModel) -> int:
        """The pages for which there is room beside the temporaries, which the largest step shows."""
        page_size, tokens = self.continuous_batching_config.page_size, self._most_tokens
        probe = PagedSteps(model, 1, page_size, tokens)
        device = probe.device
        try_step(probe, tokens, 1)  # which joins weights, for a while in two copies
        before = most_in_use(device, from_now=True)
        try_step(probe, tokens, self._most_requests)
        working = 2 * GRAPH_BUDGET * (most_in_use(device) - before)  # a graph reuses a block only for its own size
        trim_pool(device)
        share = self._share or SHARES_OF_MEMORY.get(device.caps.kind, OTHER_SHARE)
        limit, ceiling = device.memory().limit, ceiling_of(model, model.device)
        free = min(limit, ceiling or limit) - device.memory().in_use
        largest = max(max(each.k.nbytes, each.v.nbytes) for each in probe.store.layers.values())
        fitting = int(share * (free - working)) // probe.store.page_bytes()
        fitting = min(fitting, device.caps.max_array_size // (2 * largest))
        if fitting <= FIRST_PAGE:
            raise torch.OutOfMemoryError(
                f"no room for a KV cache: {free:,} bytes are free, and steps of {tokens} tokens need "
                f"{working:,}. Use fewer tokens in a step, or a smaller format"
            )
        return min(fitting - FIRST_PAGE, self._most_requests * pages_for(self._longest, page_size))


def serve_batches() -> None:
    serve_manager(BatchManager)
