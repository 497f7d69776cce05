"""The answer of /v1/responses, whole or as a stream. Nothing is stored."""

import itertools
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field

from vkgemm.transformers._api.answers import Delta, Odds, ToolCall
from vkgemm.transformers._api.completions import Json, Reply
from vkgemm.transformers._api.errors import ApiError
from vkgemm.transformers._api.jobs import Job
from vkgemm.transformers._api.prompts import Prompts
from vkgemm.transformers._api.response_fields import Responding

_ECHOED = {"model", "instructions", "metadata", "max_output_tokens", "temperature", "top_p", "text"}
_ECHOED |= {"parallel_tool_calls", "tool_choice", "tools"}


@dataclass
class _Item:
    kind: str  # "reasoning_text", "output_text" or "function_call_arguments", as its events are named
    text: str = ""
    call: ToolCall | None = None
    odds: list[Odds] = field(default_factory=list)
    status: str = "in_progress"
    id: str = field(default_factory=lambda: f"item_{secrets.token_hex(12)}")


class ResponseReply(Reply):
    def __init__(self, job: Job, prompts: Prompts, asked: Responding) -> None:
        super().__init__(job, prompts)
        self._head: Json = {"id": f"resp_{secrets.token_hex(12)}", "object": "response", "created_at": int(time.time())}
        self._head |= asked.model_dump(include=_ECHOED, by_alias=True)
        self._items: list[_Item] = []
        self._odds: list[Odds] = []  # of the tokens since the last that gave any text
        self._numbers = itertools.count()

    def whole(self) -> Json:
        for _ in self._events_of(self._job.answers[0].whole):
            pass
        return self._response()

    async def events(self) -> AsyncIterator[Json | str]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self._response())
        async for _, delta in self._job.deltas():
            for event in self._events_of(delta):
                yield event
        response = self._response()
        yield self._event(str(response["status"]), response=response)

    def failure(self, error: ApiError) -> Json:
        failed = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return self._event("failed", response=self._response() | failed)

    def _response(self) -> Json:
        answer = self._job.answers[0]
        finish, prompt = answer.whole.finish, len(answer.ask.request.tokens)
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": answer.cached, "cache_write_tokens": 0},
            "output_tokens": answer.tokens,
            "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
            "total_tokens": prompt + answer.tokens,
        }
        return self._head | {
            "status": "incomplete" if finish == "length" else "completed" if finish else "in_progress",
            "incomplete_details": {"reason": "max_output_tokens"} if finish == "length" else None,
            "error": None,
            "output": [self._item(each) for each in self._items],
            "usage": usage if finish else None,
        }

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _events_of(self, delta: Delta) -> Iterator[Json]:
        self._odds += delta.odds
        parts = [("reasoning_text", delta.reasoning, None), ("output_text", delta.text, None)]
        for kind, text, call in (*parts, *(("function_call_arguments", each.arguments, each) for each in delta.calls)):
            if text and (call or not self._items or self._items[-1].kind != kind):
                yield from self._close("completed")
                self._items.append(item := _Item(kind, call=call))
                yield self._event("output_item.added", output_index=len(self._items) - 1, item=self._item(item))
                if not call:
                    yield self._event("content_part.added", **self._place(), part=self._part(item))
            if text:
                item = self._items[-1]
                odds, self._odds = (self._odds, []) if kind == "output_text" or not delta.text else ([], self._odds)
                item.text, item.odds = item.text + text, item.odds + odds
                yield self._event(f"{kind}.delta", **self._place(), delta=text, **self._odds_of(item, odds))
        if delta.finish:
            yield from self._close("incomplete" if delta.finish == "length" else "completed")

    def _close(self, status: str) -> Iterator[Json]:
        for item in self._items[-1:]:
            item.status = status
            done = {"arguments": item.text, "name": item.call.name} if item.call else {"text": item.text}
            yield self._event(f"{item.kind}.done", **self._place(), **done, **self._odds_of(item, item.odds))
            if not item.call:
                yield self._event("content_part.done", **self._place(), part=self._part(item))
            yield self._event("output_item.done", output_index=len(self._items) - 1, item=self._item(item))

    def _place(self) -> Json:
        item = self._items[-1]
        return {"item_id": item.id, "output_index": len(self._items) - 1} | ({} if item.call else {"content_index": 0})

    def _odds_of(self, item: _Item, odds: list[Odds]) -> Json:
        return {"logprobs": self._logprobs(odds)} if item.kind == "output_text" else {}

    def _part(self, item: _Item) -> Json:
        notes: Json = {"annotations": []} if item.kind == "output_text" else {}
        return {"type": item.kind, "text": item.text} | notes | self._odds_of(item, item.odds)

    def _item(self, item: _Item) -> Json:
        head: Json = {"id": item.id, "status": item.status}
        if item.call:
            return head | {
                "type": "function_call",
                "call_id": item.call.id,
                "name": item.call.name,
                "arguments": item.text,
            }
        head["content"] = [self._part(item)] if item.text else []
        return head | (
            {"type": "message", "role": "assistant"}
            if item.kind == "output_text"
            else {"type": "reasoning", "summary": []}
        )
