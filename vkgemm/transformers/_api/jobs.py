"""The requests that are open, each waiting for its part of the engine's reports."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from transformers import PreTrainedTokenizerBase

from vkgemm.transformers._api.answers import Answer, Delta
from vkgemm.transformers._api.errors import ApiError
from vkgemm.transformers._api.prompts import Ask
from vkgemm.transformers._api.worker import Worker
from vkgemm.transformers._serving.requests import Cancel, Load, Output, Report

MOST_OPEN = 2048  # answers that run or wait
_GAUGES = {
    "running": "Answers in the engine's steps",
    "waiting": "Answers that wait for room",
    "used_tokens": "Of the cache, held by running answers",
    "cache_tokens": "The cache's size",
    "warm_ups": "Trial steps still to run, while no request does",
}


class Job:
    """One request's answers."""

    def __init__(self, jobs: "Jobs", answers: list[Answer]) -> None:
        self._jobs, self.answers, self.started = jobs, answers, time.monotonic()
        self._open = {each.ask.request.id: place for place, each in enumerate(answers)}
        self._unread = defaultdict[str, list[Output]](list)
        self._has_news = asyncio.Event()

    def note(self, output: Output) -> None:
        self._unread[output.id].append(output)
        self._has_news.set()

    async def deltas(self) -> AsyncIterator[tuple[int, Delta]]:
        """Each with its answer's place. A slow reader gets fewer and longer ones."""
        try:
            while self._open:
                await self._has_news.wait()
                self._has_news.clear()
                unread, self._unread = self._unread, defaultdict(list)
                for name, outputs in unread.items():
                    if (place := self._open.get(name)) is not None:
                        yield place, self._read(self.answers[place], outputs)
        finally:
            self.close()

    def _read(self, answer: Answer, outputs: list[Output]) -> Delta:
        before, jobs, request = answer.tokens, self._jobs, answer.ask.request
        delta = answer.read(outputs)
        if not before:
            jobs.first_token.observe(time.monotonic() - self.started)
            jobs.tokens.labels("prompt").inc(len(request.tokens) - answer.cached)
            jobs.tokens.labels("cached").inc(answer.cached)
        jobs.tokens.labels("generated").inc(answer.tokens - before)
        if delta.finish:
            del self._open[request.id]
            jobs.forget(request.id)
        return delta

    def close(self) -> None:
        """Stops whatever is left, as when the client has gone."""
        for name in self._open:
            self._jobs.forget(name)
        self._open = {}
        self._has_news.set()


class Jobs:
    def __init__(self, worker: Worker, tokenizer: PreTrainedTokenizerBase) -> None:
        self._worker, self._tokenizer = worker, tokenizer
        self._running: dict[str, Job] = {}  # by the answers that the engine has not finished
        self.failure: str | None = None
        self.registry = registry = CollectorRegistry()
        self.tokens = Counter("vkgemm_tokens", "Of prompts, cached and generated", ["kind"], registry=registry)
        self.first_token = Histogram("vkgemm_first_token_seconds", "The wait for an answer's start", registry=registry)
        for place, name in enumerate(Load._fields):
            gauge = Gauge(f"vkgemm_{name}", _GAUGES[name], registry=registry)
            gauge.set_function(partial(lambda place: worker.load[place], place))

    def listen(self) -> None:
        self._worker.listen(self._note, self._fail)

    def check_room(self, count: int) -> None:
        if self.failure:
            raise ApiError(self.failure, status=503)
        if len(self._running) + count > MOST_OPEN:
            raise ApiError(f"the queue is full, at {MOST_OPEN:,} answers; try again later", status=429)

    def start(self, asks: Sequence[Ask]) -> Job:
        self.check_room(len(asks))
        job = Job(self, [Answer(each, self._tokenizer) for each in asks])
        for each in asks:
            self._running[each.request.id] = job
            self._worker.send(each.request)
        return job

    def forget(self, name: str) -> None:
        if self._running.pop(name, None):
            self._worker.send(Cancel(name))

    def _note(self, report: Report) -> None:
        for output in report.outputs:
            if job := self._running.pop(output.id, None) if output.finish else self._running.get(output.id):
                job.note(output)

    def _fail(self, cause: str) -> None:
        self.failure = f"the engine has failed: {cause}"
        logging.getLogger("vkgemm").error("%s", self.failure)
        self._note(Report([Output(name, None, "error", error=self.failure) for name in self._running], Load()))
