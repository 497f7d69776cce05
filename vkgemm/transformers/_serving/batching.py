"""The manager behind `generate_batch` and `init_continuous_batching`, for a model from `load`."""

import itertools
import threading
import time
import warnings
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from queue import SimpleQueue
from typing import cast

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel

from vkgemm._backend import LEAST_PAGE, is_page_size
from vkgemm.transformers._compat.batching import (
    GenerationOutput,
    RequestStatus,
    WorkloadHints,
    fork_ids,
    keep_manager,
    serve_managers,
)
from vkgemm.transformers._generation.forward import forward_of
from vkgemm.transformers._serving.engine import Engine, Message, context_of
from vkgemm.transformers._serving.lanes import MOST_REQUESTS
from vkgemm.transformers._serving.requests import Cancel, Output, Report, Request, Sizes
from vkgemm.transformers._serving.sampling import check_options, options_in

_LEFT_OUT = ["bad_words_ids", "begin_suppress_tokens", "epsilon_cutoff", "eta_cutoff", "forced_bos_token_id"]
_LEFT_OUT += ["forced_eos_token_id", "min_length", "min_new_tokens", "no_repeat_ngram_size", "sequence_bias"]


class BatchManager:
    """It has the calls of transformers' `ContinuousBatchingManager` that add requests and give their results."""

    def __init__(
        self,
        model: PreTrainedModel,
        generation_config: GenerationConfig,
        continuous_batching_config: ContinuousBatchingConfig,
        workload_hints: WorkloadHints | None = None,
    ) -> None:
        self.model, self.generation_config = model, generation_config
        config = self.continuous_batching_config = continuous_batching_config
        if not is_page_size(config.page_size):
            raise ValueError(f"on vk, page_size must be a power of two from {LEAST_PAGE}")
        for name in filter(lambda name: getattr(generation_config, name, None), _LEFT_OUT):
            warnings.warn(f"vkgemm: batched generation leaves out {name}", stacklevel=2)
        self._defaults = options_in(generation_config) | ({} if generation_config.do_sample else {"temperature": 0.0})
        check_options(self._defaults)
        self._seed = int(torch.randint(2**31, (), device="cpu")) if config.seed is None else config.seed
        self._context, hints = context_of(model.config), workload_hints
        self._sizes = Sizes(
            config.page_size,
            config.num_sectors or config.num_blocks,
            config.max_batch_tokens,
            config.max_requests_per_batch or (min(hints.num_requests, MOST_REQUESTS) if hints else None),
            hints.max_prompt_length + hints.max_generated_length if hints and hints.max_generated_length else None,
            config.max_memory_percent,
            config.allow_block_sharing,
        )
        self.warmed_up, self._numbers = False, itertools.count()
        self._engine: Engine | None = None
        self._thread: threading.Thread | None = None
        self._inbox = SimpleQueue[Message]()
        self._changed = threading.Condition()  # guards the next two
        self._open: dict[str, tuple[GenerationOutput, bool]] = {}  # each with whether it streams
        self._results = deque[GenerationOutput]()

    def _ready_engine(self) -> Engine:
        self._engine = self._engine or Engine(self.model, self._sizes)
        return self._engine

    def warmup(self) -> None:
        self._ready_engine().warm_up()
        self.warmed_up = True

    def switch_to_cb_friendly_attn(self, *_: object) -> None:
        """Ours serves as it is."""

    def start(self) -> None:
        if not self.is_running():
            self._thread = threading.Thread(target=self._run, args=[self._ready_engine()], daemon=True)
            self._thread.start()

    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def stop(
        self,
        block: bool = True,
        timeout: float | None = None,
        keep_for_next_session: bool = False,
        hard_stop: bool = False,
    ) -> None:
        """What has been added is finished first, unless the stop is hard."""
        for each in list(self._open) if hard_stop else ():
            self.cancel_request(each)
        if self._thread and self.is_running():
            self._inbox.put(None)
            self._thread.join(timeout if block else 0)
        if keep_for_next_session:
            keep_manager(self.model, self)

    def destroy(self) -> None:
        self.stop(hard_stop=True)
        self._engine = None

    def add_request(
        self,
        input_ids: Sequence[int],
        request_id: str | None = None,
        max_new_tokens: int | None = None,
        streaming: bool = False,
        record_timestamps: bool = False,
        eos_token_id: int | list[int] | None = None,
        **options: float,
    ) -> str:
        """A prompt that is refused raises, unless it has an id. Then its result has the error."""
        check_options(options)
        ids = list(input_ids.tolist() if hasattr(input_ids, "tolist") else input_ids)
        generation, name = self.generation_config, request_id or f"req_{next(self._numbers)}"
        most = generation.max_new_tokens if max_new_tokens is None else max_new_tokens
        if (cause := self._obstacle_to(name, ids, most)) and request_id is None:
            raise ValueError(cause)
        ends = generation.eos_token_id if eos_token_id is None else eos_token_id
        ends = self.model.config.get_text_config().eos_token_id if ends is None else ends
        most = min(most or self._context, self._context - len(ids))
        request = Request(name, ids, most, frozenset(ends if isinstance(ends, list) else [ends]), {})
        bias = dict.fromkeys(generation.suppress_tokens or (), -float("inf"))
        logprobs = 0 if self.continuous_batching_config.return_logprobs else None
        for each in fork_ids(name, generation.num_return_sequences or 1):
            result = GenerationOutput(each, ids, timestamps=[] if record_timestamps else None)
            with self._changed:
                if cause:
                    self._results.append(replace(result, error=cause, status=RequestStatus.FAILED))
                    self._changed.notify_all()
                    continue
                self._open[each] = result, streaming
            # A request's own seed gives the same answers under any name.
            seed = int(options["seed"]) ^ zlib.crc32(each[len(name) :].encode()) if "seed" in options else None
            seed = zlib.crc32(each.encode(), self._seed % 2**32) if seed is None else seed
            drawing = self._defaults | options | {"seed": seed}
            self._inbox.put(request._replace(id=each, options=drawing, bias=bias, logprobs=logprobs))
        return name

    def _obstacle_to(self, name: str, ids: Sequence[object], most: object) -> str | None:
        words = cast(torch.Tensor, self.model.get_input_embeddings().weight).shape[0]
        if not 0 < len(ids) < self._context:
            return f"the prompt has {len(ids):,} tokens, and the model takes from 1 to {self._context - 1:,}"
        if not all(isinstance(each, int) and 0 <= each < words for each in ids):
            return f"the prompt's tokens must be integers from 0 to {words - 1}"
        if not (most is None or (isinstance(most, int) and most > 0)):
            return f"the number of new tokens must be a positive integer, not {most!r}"
        return f"the request {name!r} is still running" if name in self._open else None

    def add_requests(
        self,
        inputs: Sequence[Sequence[int]],
        max_new_tokens: int | None = None,
        streaming: bool = False,
        record_timestamps: bool = False,
        **options: float,
    ) -> list[str]:
        names = [f"req_{next(self._numbers)}" for _ in inputs]
        for ids, name in zip(inputs, names, strict=True):
            self.add_request(ids, name, max_new_tokens, streaming, record_timestamps, None, **options)
        return names

    def cancel_request(self, request_id: str) -> None:
        for each in fork_ids(request_id, self.generation_config.num_return_sequences or 1):
            with self._changed:
                self._open.pop(each, None)
                self._changed.notify_all()
            self._inbox.put(Cancel(each))

    def get_result(self, request_id: str | None = None, timeout: float | None = None) -> GenerationOutput | None:
        def place() -> int | None:
            return next((at for at, each in enumerate(self._results) if request_id in (None, each.request_id)), None)

        with self._changed:
            self._changed.wait_for(lambda: place() is not None or not self._thread, timeout)
            if (at := place()) is None:
                return None
            result = self._results[at]
            del self._results[at]
            return result

    def request_id_iter(self, request_id: str) -> Iterator[GenerationOutput]:
        while (result := self.get_result(request_id, 0.1)) or (self._thread and request_id in self._open):
            if result:
                yield result
                if result.is_finished():
                    return

    def __iter__(self) -> Iterator[GenerationOutput]:
        return iter(self.get_result, None)

    def _run(self, engine: Engine) -> None:
        try:
            engine.run(self._inbox, self._note)
        except Exception as error:
            self._engine = None
            self._note(
                Report([Output(each, None, "error", error=str(error)) for each in list(self._open)], engine.load)
            )
            raise
        finally:
            with self._changed:
                self._thread = None
                self._changed.notify_all()

    def _note(self, report: Report) -> None:
        with self._changed:
            for output in (each for each in report.outputs if each.id in self._open):
                result, streams = self._open.pop(output.id) if output.finish else self._open[output.id]
                _add_to(result, output)
                if output.finish or streams:
                    self._results.append(snapshot := copy(result))
                    vars(snapshot).update({name: copy(each) for name, each in vars(result).items()})
            self._changed.notify_all()


def _add_to(result: GenerationOutput, output: Output) -> None:
    now = time.perf_counter()
    result.status = RequestStatus.FINISHED if output.finish else RequestStatus.DECODING
    result.lifespan = (result.lifespan[0] if result.generated_tokens else now, now if output.finish else -1)
    if output.token is None:
        result.error, result.status = output.error, RequestStatus.FAILED
        return
    result.generated_tokens.append(output.token)
    result.logprobs += [each for _, each in output.logprobs or ()]
    if result.timestamps is not None:
        result.timestamps.append(now)


def serve_batches() -> None:
    serve_managers(BatchManager, forward_of)
