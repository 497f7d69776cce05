"""transformers' continuous batching, with a public method for each private one that we replace."""

import copy
import types
from collections.abc import Callable, Iterable

import torch
from transformers import ContinuousBatchingConfig
from transformers.generation.continuous_batching import continuous_api as api
from transformers.generation.continuous_batching.cache import PagedAttentionCache
from transformers.generation.continuous_batching.requests import FutureRequestState, RequestState
from transformers.generation.continuous_batching.scheduler import SCHEDULER_MAPPING
from transformers.generation.continuous_batching.utils import WorkloadHints

from vkgemm.torch._compat import patch

__all__ = [
    "FIRST_PAGE",
    "BlockAllocator",
    "FutureRequestState",
    "Manager",
    "Processor",
    "RequestState",
    "WorkloadHints",
    "fork_of",
    "prompt_length_of",
    "serve_manager",
]

FIRST_PAGE = 2  # the allocator keeps two for itself


def prompt_length_of(state: RequestState) -> int:
    """A request that was set aside starts anew, with its answer so far counted among its initial tokens."""
    return state._true_initial_tokens or len(state.initial_tokens)


def fork_of(request_id: str) -> str:
    """Which of a request's several answers this is, or "" for the first."""
    return request_id.partition("__child#")[2]


class BlockAllocator(PagedAttentionCache):
    """It counts the pages of one layer with no memory. Layers with a sliding window keep all their tokens too."""

    def __init__(self, config: ContinuousBatchingConfig, copy_page: Callable[[int, int], None]) -> None:
        states = [(torch.Size((1, 1, 1, 32)), torch.float16, "meta")] * 2
        start: Callable[..., None] = super().__init__
        start(types.SimpleNamespace(num_hidden_layers=1), config, torch.device("meta"), {0: states})
        self._copy_page = copy_page

    def pages_of(self, request_id: str) -> list[int]:
        return self.layer_to_allocator[0].block_table[request_id]

    def perform_cache_copy(self, copies: dict[str, tuple[list[int], list[int]]]) -> None:
        for source, target in zip(*copies[self.layer_to_allocator[0].layer_type], strict=True):
            self._copy_page(source, target)


class Exchange:
    """What the processor's other methods need of its inputs and outputs."""

    compute_stream = None

    def __init__(self) -> None:
        self.reset()

    def prepare_batch_tensors(self, requests_in_batch: list[FutureRequestState], **_: object) -> None:
        self.next_batch = requests_in_batch

    def prepare_batch_update(self) -> tuple[list[FutureRequestState], list[int], None]:
        return [each for each, _ in self.results], [token for _, token in self.results], None

    def reset(self) -> None:
        self.next_batch, self.results = list[FutureRequestState](), list[tuple[FutureRequestState, int]]()
        self.running: list[tuple[int, FutureRequestState]] = []  # the rows of the last step that draw a token
        self.read_drawn: Callable[[], list[int]] | None = None


class Processor(api.ContinuousBatchProcessor):
    """It has a manager's queues and a scheduler of its own, and no tensors. A subclass runs the steps."""

    def __init__(self, manager: "Manager", pages: BlockAllocator) -> None:
        config, helper = manager.continuous_batching_config, copy.copy(manager.distributed_helper)
        patch(helper, "set_tp_seed", lambda *_: None)  # each request has a seed of its own
        shared = "generation_config logit_processor input_queue cancel_queue output_router background_thread_status"
        scheduler: Callable[..., object] = SCHEDULER_MAPPING[config.scheduler_type]
        start: Callable[..., None] = super().__init__
        start(
            **{name: getattr(manager, name) for name in shared.split()},
            cache=pages,
            config=manager.model.config.get_text_config(),
            continuous_batching_config=config,
            scheduler=scheduler(pages, config.safety_margin, config.max_requests_per_batch),
            distributed_helper=helper,
            model_device=torch.device("meta"),
            model_dtype=torch.float16,
        )
        self.exchange = Exchange()
        patch(self, "inputs_and_outputs", self.exchange)

    def run_step(self) -> None:
        """Runs `exchange.next_batch`, and leaves the tokens that are known by now in `exchange.results`."""
        raise NotImplementedError

    def _generation_step(self, model: object) -> None:
        self.run_step()

    def fail(self, states: Iterable[RequestState], error: Exception) -> None:
        """Ends these requests, and lets the others go on."""
        for state in states:
            self._handle_request_error(error, state)
            self.scheduler.finish_request(state.request_id)
            self.scheduler.block_new_requests = False


class Manager(api.ContinuousBatchingManager):
    def new_processor(self) -> Processor | None:
        """None leaves the steps to transformers."""
        raise NotImplementedError

    def _get_batch_processor(self) -> api.ContinuousBatchProcessor:
        ours = None if self.batch_processor else self.new_processor()
        return ours or super()._get_batch_processor()


def serve_manager(kind: type[Manager]) -> None:
    """Makes `generate_batch` and the server use a class of ours, for which transformers has no hook."""
    patch(api, "ContinuousBatchingManager", kind)
