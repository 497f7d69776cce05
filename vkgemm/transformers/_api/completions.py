"""The answers of /v1/chat/completions and /v1/completions, whole or as a stream."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence

from vkgemm.transformers._api import fields
from vkgemm.transformers._api.answers import Answer, Delta, Odds, ToolCall
from vkgemm.transformers._api.errors import ApiError
from vkgemm.transformers._api.jobs import Job
from vkgemm.transformers._api.prompts import Prompts

LEAST_LOGPROB = -9999.0  # JSON has no infinity, and this is OpenAI's word for it

Json = dict[str, object]


class Reply(ABC):
    """One endpoint's way to write a job's answers."""

    def __init__(self, job: Job, prompts: Prompts) -> None:
        self._job, self._prompts = job, prompts

    @abstractmethod
    def whole(self) -> Json:
        """Once the job has ended."""

    @abstractmethod
    def events(self) -> AsyncIterator[Json | str]: ...

    def failure(self, error: ApiError) -> Json:
        """The last event of a stream that fails."""
        return error.body

    def _logprob(self, token: int, logprob: float) -> Json:
        """A token may be a part of a character, which only its bytes show."""
        guided = self._prompts.vocabulary.guided
        data = guided.decode_bytes([token]) if token < guided.vocab_size else b""
        return {"token": data.decode(errors="replace"), "logprob": max(logprob, LEAST_LOGPROB), "bytes": list(data)}

    def _logprobs(self, odds: Sequence[Odds]) -> list[Json]:
        return [self._logprob(*own) | {"top_logprobs": [self._logprob(*each) for each in rest]} for own, *rest in odds]


class _Choices(Reply):
    kind: str
    chunk_kind: str

    def __init__(self, job: Job, prompts: Prompts, asked: fields.Choices) -> None:
        super().__init__(job, prompts)
        self._asked = asked
        self._head: Json = {"id": f"cmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": asked.model}

    @abstractmethod
    def _choice(self, place: int, answer: Answer, delta: Delta, is_first: bool) -> Json:
        """Without its index and its finish."""

    def _body(self, kind: str, choices: Sequence[tuple[int, Delta, bool]]) -> Json:
        answers = self._job.answers
        listed = [
            {"index": place, **self._choice(place, answers[place], delta, is_first), "finish_reason": delta.finish}
            for place, delta, is_first in choices
        ]
        return self._head | {"object": kind, "choices": listed}

    def _usage(self) -> Json:
        answers = self._job.answers
        firsts, made = answers[:: self._asked.n], sum(each.tokens for each in answers)
        prompt = sum(len(each.ask.request.tokens) for each in firsts)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": made,
            "total_tokens": prompt + made,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached for each in firsts)},
            "completion_tokens_details": {"reasoning_tokens": sum(each.reasoning_tokens for each in answers)},
        }

    def whole(self) -> Json:
        choices = [(place, each.whole, True) for place, each in enumerate(self._job.answers)]
        return self._body(self.kind, choices) | {"usage": self._usage()}

    async def events(self) -> AsyncIterator[Json | str]:
        begun: set[int] = set()
        async for place, delta in self._job.deltas():
            if delta != Delta():
                yield self._body(self.chunk_kind, [(place, delta, place not in begun)])
                begun.add(place)
        if self._asked.stream_options.include_usage:
            yield self._body(self.chunk_kind, []) | {"usage": self._usage()}
        yield "[DONE]"


class ChatReply(_Choices):
    kind, chunk_kind = "chat.completion", "chat.completion.chunk"

    def _choice(self, place: int, answer: Answer, delta: Delta, is_first: bool) -> Json:
        message: Json = {"role": "assistant", "content": None if delta.calls else ""} if is_first else {}
        message |= {"content": delta.text} if delta.text else {}
        message |= {"reasoning_content": delta.reasoning} if delta.reasoning else {}
        if delta.calls:
            numbered = enumerate(delta.calls, len(answer.whole.calls) - len(delta.calls))
            message["tool_calls"] = [
                _call(each) | ({"index": at} if self._asked.stream else {}) for at, each in numbered
            ]
        logprobs = None if answer.ask.request.logprobs is None else {"content": self._logprobs(delta.odds)}
        return {"delta" if self._asked.stream else "message": message, "logprobs": logprobs}


def _call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


class CompletionReply(_Choices):
    kind = chunk_kind = "text_completion"

    def __init__(self, job: Job, prompts: Prompts, asked: fields.Completion) -> None:
        super().__init__(job, prompts, asked)
        self._echoes, self._offsets = asked.echo, [0] * len(job.answers)

    def _choice(self, place: int, answer: Answer, delta: Delta, is_first: bool) -> Json:
        request, tokenizer = answer.ask.request, self._prompts.model.tokenizer
        needs_prompt = is_first and (self._echoes or request.logprobs is not None)
        prompt = str(tokenizer.decode(request.tokens, skip_special_tokens=True)) if needs_prompt else ""
        if request.logprobs is None:
            return {"text": prompt + delta.text, "logprobs": None}
        listed, offsets = [[self._logprob(*each) for each in odds] for odds in delta.odds], []
        self._offsets[place] += len(prompt)
        for own, *_ in listed:
            offsets.append(self._offsets[place])
            self._offsets[place] += len(str(own["token"]))
        logprobs = {
            "tokens": [each[0]["token"] for each in listed],
            "token_logprobs": [each[0]["logprob"] for each in listed],
            "top_logprobs": [{one["token"]: one["logprob"] for one in each} for each in listed],
            "text_offset": offsets,
        }
        return {"text": delta.text, "logprobs": logprobs}
