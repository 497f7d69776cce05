"""transformers' continuous batching on our pages. Its scheduler and its ledger of pages stay; we run each step.

Its own steps keep their block table for CUDA and XPU, and would gather every key and build a mask on any other device.
"""

import copy
import dataclasses
import warnings
from typing import Any

import torch
from transformers.generation.continuous_batching import continuous_api as api
from transformers.generation.continuous_batching.requests import RequestState

from vkgemm._engine.services import most_in_use, trim_pool
from vkgemm._plan.attention.batch import LEAST_PAGE, is_page_size
from vkgemm.transformers._generation.paged_steps import GRAPH_BUDGET, PagedSteps
from vkgemm.transformers._generation.runner import MOST_TOKENS, Stepper
from vkgemm.transformers._generation.sampling import NEUTRAL, Sampler, options_in
from vkgemm.transformers._serving.processor import Ledger, Processor, context_of, pages_for, try_step
from vkgemm.transformers._state.slots import Unrecordable

MOST_REQUESTS = 128  # in a step
SHARES_OF_MEMORY = {"discrete": 0.9}  # of what is free. Other devices share theirs with the host
OTHER_SHARE = 0.25
_LAYER_TYPES = {"full_attention", "sliding_attention"}
_FIRST_PAGE = 2  # the ledger keeps two for itself
_UNUSED: dict[str, Any] = {
    "use_cuda_graph": False,
    "use_async_batching": False,
    "cpu_offload_space": 0.0,
    "default_compile_level": 0,
}
_UNUSED |= dict.fromkeys(("varlen_compile_config", "decode_compile_config", "per_request_processors"))


class BatchManager(api.ContinuousBatchingManager):  # type: ignore[misc]
    logit_processor: Any

    def __init__(self, model: Any, generation_config: Any, continuous_batching_config: Any, workload_hints: Any = None):
        self._is_ours = isinstance(getattr(model.base_model, "forward", None), Stepper)
        config, hints = continuous_batching_config, workload_hints
        if not self._is_ours:
            super().__init__(model, generation_config, config, hints)
            return
        if not is_page_size(config.page_size) or config.return_logprobs:
            raise ValueError(f"on vk, page_size must be a power of two from {LEAST_PAGE}, and return_logprobs false")
        if others := set(getattr(model.config.get_text_config(), "layer_types", None) or ()) - _LAYER_TYPES:
            raise Unrecordable(f"continuous batching takes no layers of the type {min(others)}")
        sizes = {"max_batch_tokens": config.max_batch_tokens or MOST_TOKENS}
        sizes["max_requests_per_batch"] = config.max_requests_per_batch or min(
            getattr(hints, "num_requests", 0) or MOST_REQUESTS, MOST_REQUESTS
        )
        self._share = config.max_memory_percent
        self._longest = (hints and hints.max_prompt_length + hints.max_generated_length) or context_of(model.config)
        rest = copy.copy(generation_config)
        vars(rest).update(do_sample=False, repetition_penalty=None)
        super().__init__(model, rest, dataclasses.replace(config, **_UNUSED, **sizes), hints)
        for each in self.logit_processor.logits_processor:
            warnings.warn(f"vkgemm: batched generation leaves out {type(each).__name__}", stacklevel=2)
        settings = {name: getattr(generation_config, name, None) for name in ("do_sample", *NEUTRAL)}
        self.logit_processor = Sampler(options_in(settings), config.seed)

    def switch_to_cb_friendly_attn(self, *args: Any, **kwargs: Any) -> None:
        if not self._is_ours:
            super().switch_to_cb_friendly_attn(*args, **kwargs)

    def check_request(self, ids: Any, max_new_tokens: Any, **options: Any) -> None:
        words, context = self.model.get_input_embeddings().weight.shape[0], context_of(self.model.config)
        if not 0 < len(ids) < context:
            raise ValueError(f"the prompt has {len(ids):,} tokens, and the model takes from 1 to {context - 1:,}")
        if not all(isinstance(each, int) and 0 <= each < words for each in ids):
            raise ValueError(f"the prompt's tokens must be integers from 0 to {words - 1}")
        if not (max_new_tokens is None or (isinstance(max_new_tokens, int) and max_new_tokens > 0)):
            raise ValueError(f"the number of new tokens must be a positive integer, not {max_new_tokens!r}")
        self.logit_processor.check_kwargs(options)

    def add_request(
        self, input_ids: Any, request_id: Any = None, max_new_tokens: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_ours:
            input_ids = input_ids.tolist() if hasattr(input_ids, "tolist") else input_ids
            max_new_tokens = self.generation_config.max_new_tokens if max_new_tokens is None else max_new_tokens
            try:
                self.check_request(input_ids, max_new_tokens)
            except ValueError as error:
                if request_id is None:
                    raise
                self.output_router.fail_and_deliver(RequestState(request_id, list(input_ids)), error)
                return request_id
            room = context_of(self.model.config) - len(input_ids)
            max_new_tokens = min(max_new_tokens or room, room)
        return super().add_request(input_ids, request_id, max_new_tokens, *args, **kwargs)

    def _get_batch_processor(self) -> Any:
        if not self._is_ours or self.batch_processor:
            return super()._get_batch_processor()
        config = self.continuous_batching_config
        self.model.base_model.forward.notice_changes()
        config.num_sectors = config.num_sectors or config.num_blocks or self._pages_that_fit()
        steps = PagedSteps(self.model, config.num_sectors + _FIRST_PAGE, config.page_size, config.max_batch_tokens)
        try_step(steps, 1, 1)  # so that a model that cannot be batched says so now
        ledger, scheduler = Ledger(config, steps), api.SCHEDULER_MAPPING[config.scheduler_type]
        shared = "generation_config logit_processor input_queue cancel_queue output_router background_thread_status"
        parts = {
            name: getattr(self, name) for name in (*shared.split(), "distributed_helper", "continuous_batching_config")
        }
        parts["scheduler"] = scheduler(ledger, config.safety_margin, config.max_requests_per_batch)
        return Processor(steps, cache=ledger, config=self.model.config.get_text_config(), **parts)

    def _pages_that_fit(self) -> int:
        """Beside the temporaries, which the largest step shows."""
        config = self.continuous_batching_config
        probe = PagedSteps(self.model, 1, config.page_size, config.max_batch_tokens)
        device, page_size = probe.device, config.page_size
        try_step(probe, config.max_batch_tokens, 1)  # which joins weights, for a while in two copies
        before = most_in_use(device, from_now=True)
        try_step(probe, config.max_batch_tokens, config.max_requests_per_batch)
        working = 2 * GRAPH_BUDGET * (most_in_use(device) - before)  # a graph reuses a block only for its own size
        trim_pool(device)
        share = self._share or SHARES_OF_MEMORY.get(device.caps.kind, OTHER_SHARE)
        free = device.memory().limit - device.memory().in_use
        largest = max(max(each.k.nbytes, each.v.nbytes) for each in probe.store.layers.values())
        fitting = min(int(share * (free - working)) // probe.page_bytes(), device.caps.max_array_size // (2 * largest))
        if fitting <= _FIRST_PAGE:
            raise torch.OutOfMemoryError(
                f"no room for a KV cache: {free:,} bytes are free, and steps of {config.max_batch_tokens} tokens need "
                f"{working:,}. Use fewer tokens in a step, or a smaller format"
            )
        wanted: int = config.max_requests_per_batch * pages_for(self._longest, page_size)
        return min(fitting - _FIRST_PAGE, wanted)


def serve_batches() -> None:
    api.ContinuousBatchingManager = BatchManager
