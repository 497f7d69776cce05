"""Runs the steps that transformers' scheduler chooses, and gives it each step's tokens while the next one runs."""

from transformers import PreTrainedConfig

from vkgemm._backend import ceil_div, read_later
from vkgemm.transformers._compat.batching import BlockAllocator, Manager, Processor, RequestState
from vkgemm.transformers._generation.forward import NOT_FINITE
from vkgemm.transformers._generation.paged_steps import PagedSteps, drawn_in_row, padded_counts
from vkgemm.transformers._generation.sampling import Sampler
from vkgemm.transformers._state.pages import Chunk


def context_of(config: PreTrainedConfig) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 1 << 20


def pages_for(tokens: int, page_size: int) -> int:
    """The scheduler takes one ahead."""
    return tokens // page_size + 2


class StepProcessor(Processor):
    def __init__(self, manager: Manager, steps: PagedSteps, sampler: Sampler, most_requests: int) -> None:
        self._pages = BlockAllocator(manager.continuous_batching_config, steps.store.copy_page)
        super().__init__(manager, self._pages)
        self._steps, self._sampler, self._most_requests = steps, sampler, most_requests

    def run_step(self) -> None:
        exchange, active = self.exchange, self.scheduler.active_requests
        batch = [each for each in exchange.next_batch if each.query_length]  # others only wait to be forked
        # Since the last step, a request may have ended, been cancelled, or been set aside to start anew.
        last = [(row, each) for row, each in exchange.running if active.get(each.state.request_id) is each.state]
        rows = {each.state.request_id: row for row, each in last}
        chunks = [self._chunk_of(each.state, rows.get(each.state.request_id)) for each in batch]
        outputs = self._steps.logits_of(chunks) if chunks else None

        drawn = exchange.read_drawn() if exchange.read_drawn else []
        if outputs:
            newest, out = {name: drawn[row] for name, row in rows.items()}, self._steps.drawn[: len(outputs[0])]
            self._sampler.draw([each.state for each in batch], newest, *outputs, out)
            read = read_later(out)
            exchange.read_drawn = lambda: read().tolist()
        exchange.running = [(row, each) for row, each in enumerate(batch) if each.has_new_token]
        for each in batch:
            if not each.has_new_token:  # a step later, transformers would take it for done, and share none of it
                self._pages.mark_complete_blocks(each.state, each.complete_blocks)
        # A row with NaN drew -1. Rows do not mix, so the others are sound.
        exchange.results = [(each, drawn[row]) for row, each in last if drawn[row] >= 0]
        self.fail((each.state for row, each in last if drawn[row] < 0), FloatingPointError(NOT_FINITE))

    def _chunk_of(self, state: RequestState, last_row: int | None) -> Chunk:
        tokens = state.tokens_to_process if last_row is None else [drawn_in_row(last_row)]
        chunk = Chunk(tokens, state.position_offset, self._pages.pages_of(state.request_id))
        state.position_offset += len(tokens)
        state.tokens_to_process = tokens[-1:]  # the scheduler counts them before it has the next
        return chunk

    def warmup(self, model: object) -> None:
        """Records and compiles now, which would otherwise hold up the first requests."""
        most_rows, store = min(self._most_requests, self._steps.most_tokens), self._steps.store
        for rows in padded_counts(most_rows) * 2:
            try_step(self._steps, rows, rows)
        most_width = min(pages_for(context_of(self.config), store.page_size), store.pages)
        self._steps.record_general_graphs(most_rows, most_width)


def try_step(steps: PagedSteps, tokens: int, rows: int) -> None:
    """Runs a step on a page that the allocator never gives out."""
    count = tokens // rows
    logits, lengths = steps.logits_of([Chunk([0] * count, 0, [0] * ceil_div(count, steps.store.page_size))] * rows)
    Sampler({}, 0).draw([RequestState("", [0])], {}, logits, lengths)
