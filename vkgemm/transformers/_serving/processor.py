"""Runs the steps that transformers' scheduler chooses, and gives it each step's tokens while the next one runs."""

import copy
import types
from collections.abc import Callable
from typing import Any

import torch
from transformers.generation.continuous_batching import continuous_api as api
from transformers.generation.continuous_batching.requests import RequestState

from vkgemm._engine.services import read_later
from vkgemm._plan.plan import ceil_div
from vkgemm.transformers._generation.paged_steps import Chunk, PagedSteps, drawn_in_row, padded_counts
from vkgemm.transformers._generation.runner import NOT_FINITE
from vkgemm.transformers._generation.sampling import Sampler


def context_of(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 1 << 20


def pages_for(tokens: int, page_size: int) -> int:
    """The scheduler takes one ahead."""
    return tokens // page_size + 2


class Ledger(api.PagedAttentionCache):  # type: ignore[misc]
    """It counts the pages of one layer with no memory. Layers with a sliding window keep all their tokens too."""

    def __init__(self, config: Any, steps: PagedSteps) -> None:
        states = [(torch.Size((1, 1, 1, 32)), torch.float16, "meta")] * 2
        super().__init__(types.SimpleNamespace(num_hidden_layers=1), config, torch.device("meta"), {0: states})
        self._store = steps.store

    def pages_of(self, request_id: str) -> list[int]:
        pages: list[int] = self.layer_to_allocator[0].block_table[request_id]
        return pages

    def perform_cache_copy(self, copies: Any) -> None:
        for source, target in zip(*copies[self.layer_to_allocator[0].layer_type], strict=True):
            for pages in self._store.layers.values():
                pages.copy_page(source, target)


class _Exchange:
    """What the processor's other methods need of its inputs and outputs."""

    compute_stream = None

    def __init__(self) -> None:
        self.reset()

    def prepare_batch_tensors(self, requests_in_batch: list[Any], **_: Any) -> None:
        self.next_batch = requests_in_batch

    def prepare_batch_update(self) -> tuple[Any, Any, None]:
        return [each for each, _ in self.results], [token for _, token in self.results], None

    def reset(self) -> None:
        self.next_batch, self.results = list[Any](), list[tuple[Any, int]]()
        self.running: list[tuple[int, Any]] = []  # the rows of the last step that draw a token
        self.read_drawn: Callable[[], Any] | None = None


class Processor(api.ContinuousBatchProcessor):  # type: ignore[misc]
    def __init__(self, steps: PagedSteps, distributed_helper: Any, **parts: Any) -> None:
        helper = copy.copy(distributed_helper)
        helper.set_tp_seed = lambda *_: None  # each request has a seed of its own
        super().__init__(
            **parts, distributed_helper=helper, model_device=torch.device("meta"), model_dtype=torch.float16
        )
        self._steps, self.inputs_and_outputs = steps, _Exchange()

    def _generation_step(self, _: Any) -> None:
        exchange, active = self.inputs_and_outputs, self.scheduler.active_requests
        batch = [each for each in exchange.next_batch if each.query_length]  # others only wait to be forked
        # Since the last step, a request may have ended, been cancelled, or been set aside to start anew.
        last = [(row, each) for row, each in exchange.running if active.get(each.state.request_id) is each.state]
        rows = {each.state.request_id: row for row, each in last}
        chunks = [self._chunk_of(each.state, rows.get(each.state.request_id)) for each in batch]
        outputs = self._steps.logits_of(chunks) if chunks else None

        drawn = exchange.read_drawn().tolist() if exchange.read_drawn else []
        if outputs:
            newest, out = {name: drawn[row] for name, row in rows.items()}, self._steps.drawn[: len(outputs[0])]
            self.logit_processor.draw([each.state for each in batch], newest, *outputs, out)
            exchange.read_drawn = read_later(out)
        exchange.running = [(row, each) for row, each in enumerate(batch) if each.has_new_token]
        for each in batch:
            if not each.has_new_token:  # a step later, transformers would take it for done, and share none of it
                self.cache.mark_complete_blocks(each.state, each.complete_blocks)
        self._report([(each, drawn[row]) for row, each in last])

    def _report(self, results: list[tuple[Any, int]]) -> None:
        self.inputs_and_outputs.results = [(each, token) for each, token in results if token >= 0]
        for each, token in results:
            if token < 0:  # rows do not mix, so the others are sound
                self._handle_request_error(FloatingPointError(NOT_FINITE), each.state)
                self.scheduler.finish_request(each.state.request_id)
                self.scheduler.block_new_requests = False

    def _chunk_of(self, state: Any, last_row: int | None) -> Chunk:
        tokens = state.tokens_to_process if last_row is None else [drawn_in_row(last_row)]
        chunk = Chunk(tokens, state.position_offset, self.cache.pages_of(state.request_id))
        state.position_offset += len(tokens)
        state.tokens_to_process = tokens[-1:]  # the scheduler counts them before it has the next
        return chunk

    def warmup(self, _: Any) -> None:
        """Records and compiles now, which would otherwise hold up the first requests."""
        most_rows, store = min(self.cb_config.max_requests_per_batch, self.max_batch_tokens), self._steps.store
        for rows in padded_counts(most_rows) * 2:
            try_step(self._steps, rows, rows)
        most_width = min(pages_for(context_of(self.config), store.page_size), store.pages)
        self._steps.record_general_graphs(most_rows, most_width)


def try_step(steps: PagedSteps, tokens: int, rows: int) -> None:
    """On a page that the ledger never gives out."""
    count = tokens // rows
    logits, lengths = steps.logits_of([Chunk([0] * count, 0, [0] * ceil_div(count, steps.store.page_size))] * rows)
    Sampler({}, 0).draw([RequestState("", [0])], {}, logits, lengths)
