"""Runs a model for many requests at once, on one thread. Requests come from a queue, and each step gives a report."""

import logging
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import Empty
from typing import Protocol

from transformers import PreTrainedConfig, PreTrainedModel

import vkgemm as vg
from vkgemm.torch._device.errors import with_torch_errors
from vkgemm.transformers._generation.forward import NOT_FINITE
from vkgemm.transformers._serving.lanes import Alone, Batched
from vkgemm.transformers._serving.requests import Cancel, Finish, Load, Output, Report, Request, Sizes
from vkgemm.transformers._serving.sampling import Drawn, Sampler
from vkgemm.transformers._serving.sequence import Grammars, Sequence

Message = Request | Cancel | None  # the last asks the engine to finish what it has, and return


class Inbox(Protocol):
    def get(self, block: bool, /) -> Message: ...


def context_of(config: PreTrainedConfig) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 1 << 20


class Engine:
    @with_torch_errors
    def __init__(
        self,
        model: PreTrainedModel,
        sizes: Sizes,
        grammars: Grammars | None = None,
        adapted: Iterable[PreTrainedModel] = (),
    ) -> None:
        """`adapted` are the model's twins, each with an adapter."""
        models = [model, *adapted]
        self._grammars, self._alone = grammars, Alone(models, self, Sampler(grammars))
        self._sequences: dict[str, Sequence] = {}
        self._outputs: list[Output] = []
        self._batched: Batched | None = None
        self._warm_ups = deque[Callable[[], object]]()
        try:
            self._batched = Batched(models, sizes, sizes.longest or context_of(model.config), self, Sampler(grammars))
        except vg.UnsupportedError as error:
            logging.getLogger("vkgemm").warning("This model takes one request at a time, since %s", error)
        self._lanes = [each for each in (self._batched, self._alone) if each]

    @with_torch_errors
    def warm_up(self, when_idle: bool = False) -> None:
        self._warm_ups = deque(self._batched.warm_ups() if self._batched else ())
        while self._warm_ups and not when_idle:
            self._warm_ups.popleft()()

    @property
    def load(self) -> Load:
        loads = [Load(warm_ups=len(self._warm_ups)), *(each.load for each in self._lanes)]
        return Load(*map(sum, zip(*loads, strict=True)))

    def run(self, inbox: Inbox, send: Callable[[Report], None]) -> None:
        is_open, load = True, self.load
        while is_open or self._sequences:
            with suppress(Empty):
                has_work = load.running or load.waiting or load.warm_ups
                while message := inbox.get(is_open and not (self._sequences or self._outputs or has_work)):
                    self._take(message)
                is_open = False
            if is_open and self._warm_ups and not (self._sequences or self._outputs):
                self._warm_ups.popleft()()
            self._step()
            outputs, self._outputs, last, load = self._outputs, [], load, self.load
            if outputs or load != last:
                send(Report(outputs, load))

    def _take(self, message: Request | Cancel) -> None:
        if isinstance(message, Cancel):
            if sequence := self._sequences.get(message.id):
                self._end(sequence)
            return
        matcher = self._grammars.matcher_for(message.grammar) if self._grammars and message.grammar else None
        sequence = self._sequences[message.id] = Sequence(message, list(message.tokens), matcher)
        (self._alone if message.image_inputs else self._lanes[0]).add(sequence)

    def _step(self) -> None:
        for lane in self._lanes:
            try:
                lane.step()
            except vg.DeviceLostError:
                raise
            except Exception as error:  # such as a lack of memory, or an image that the model refuses
                if not (running := lane.running):
                    raise
                for sequence in running:
                    self.fail(sequence, f"{type(error).__name__}: {error}")

    def give(self, sequence: Sequence, drawn: Drawn) -> None:
        request, matcher, token = sequence.request, sequence.matcher, drawn.token
        if matcher and (matcher.is_error() or (token >= 0 and not matcher.consume_token(token))):
            self.fail(sequence, f"the answer cannot be held to its grammar: {matcher.get_error().splitlines()[0]}")
            return
        if token < 0:
            self.fail(sequence, NOT_FINITE)
            return
        sequence.tokens.append(token)
        sequence.counts[token] += 1
        finish: Finish | None = "length" if sequence.answered == request.max_tokens else None
        finish = "stop" if token in request.ends else finish
        self._outputs.append(Output(request.id, token, finish, sequence.cached, drawn.logprobs))
        if finish:
            self._end(sequence)

    def fail(self, sequence: Sequence, cause: str) -> None:
        self._outputs.append(Output(sequence.request.id, None, "error", error=cause))
        self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        sequence.is_done = True
        del self._sequences[sequence.request.id]
        for lane in self._lanes:
            lane.remove(sequence)
