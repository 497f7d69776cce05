"""The routes."""

import asyncio
import json
import os
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from vkgemm.transformers._api import fields
from vkgemm.transformers._api.completions import ChatReply, CompletionReply, Json, Reply
from vkgemm.transformers._api.errors import ApiError
from vkgemm.transformers._api.guards import Access, Bodies
from vkgemm.transformers._api.jobs import Job, Jobs
from vkgemm.transformers._api.prompts import Ask, Prompts
from vkgemm.transformers._api.response_fields import Responding
from vkgemm.transformers._api.responses import ResponseReply

PREPARING_THREADS = 2  # so that one long prompt holds up no other

Asked = TypeVar("Asked", bound=fields.Common)


class _Endpoints:
    def __init__(self, served: list[Prompts], jobs: Jobs) -> None:
        self._served = {os.path.normpath(each.model.name): each for each in served}
        self._jobs, self._bodies = jobs, Bodies()
        self._preparing = ThreadPoolExecutor(PREPARING_THREADS)
        self._watchers: set[asyncio.Task[None]] = set()  # the loop keeps no hold on a task
        self._started = int(time.time())

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, fields.Chat, Prompts.chat, ChatReply)

    async def completions(self, request: Request) -> Response:
        return await self._answer(request, fields.Completion, Prompts.completion, CompletionReply)

    async def responses(self, request: Request) -> Response:
        def prepare(prompts: Prompts, asked: Responding) -> list[Ask]:
            return prompts.chat(asked.as_chat(), "input")

        return await self._answer(request, Responding, prepare, ResponseReply)

    async def models(self) -> Response:
        facts = {"object": "model", "created": self._started, "owned_by": "vkgemm"}
        return JSONResponse(
            {"object": "list", "data": [{"id": each.model.name, **facts} for each in self._served.values()]}
        )

    async def health(self) -> Response:
        if self._jobs.failure:
            raise ApiError(self._jobs.failure, status=503)
        return JSONResponse({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(generate_latest(self._jobs.registry), media_type=CONTENT_TYPE_LATEST)

    async def _answer(
        self,
        request: Request,
        kind: type[Asked],
        prepare: Callable[[Prompts, Asked], list[Ask]],
        reply_for: Callable[[Job, Prompts, Asked], Reply],
    ) -> Response:
        def checked(body: bytes) -> tuple[Prompts, Asked, list[Ask]]:
            asked = fields.parsed(kind, body)
            if not (prompts := self._served.get(os.path.normpath(asked.model))):
                names = ", ".join(repr(each.model.name) for each in self._served.values())
                raise ApiError(f"this server has only {names}", "model", 404, "model_not_found")
            return prompts, asked, prepare(prompts, asked)

        self._jobs.check_room(1)
        async with self._bodies.of(request) as body:
            prompts, asked, asks = await asyncio.get_running_loop().run_in_executor(self._preparing, checked, body)
        del body
        job = self._jobs.start(asks)
        self._watchers.add(watcher := asyncio.create_task(_close_when_gone(request, job)))
        watcher.add_done_callback(self._watchers.discard)
        reply = reply_for(job, prompts, asked)
        if asked.stream:
            return StreamingResponse(
                _stream(reply), media_type="text/event-stream", headers={"X-Accel-Buffering": "no"}
            )
        async for _ in job.deltas():
            pass
        return JSONResponse(reply.whole())


async def _close_when_gone(request: Request, job: Job) -> None:
    """The server gives this message once the client has gone, or else once the response has ended."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    job.close()


async def _stream(reply: Reply) -> AsyncIterator[str]:
    try:
        async for event in reply.events():
            yield _event(event)
    except ApiError as error:
        yield _event(reply.failure(error))


def _event(event: Json | str) -> str:
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event, separators=(',', ':'))}\n\n"


async def _refusal(_: Request, error: Exception) -> Response:
    if not isinstance(error, ApiError):
        error = (
            ApiError(error.detail, status=error.status_code) if isinstance(error, HTTPException) else ApiError("gone")
        )
    return JSONResponse(error.body, error.status)


def app_for(served: list[Prompts], jobs: Jobs, access: Access) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        jobs.listen()
        yield

    async def check_source(request: Request) -> None:
        access.check_source(request)

    async def check_key(request: Request) -> None:
        access.check_key(request)

    app = FastAPI(lifespan=lifespan, openapi_url=None, dependencies=[Depends(check_source)])
    endpoints, keyed = _Endpoints(served, jobs), APIRouter(dependencies=[Depends(check_key)])
    keyed.post("/v1/chat/completions")(endpoints.chat)
    keyed.post("/v1/completions")(endpoints.completions)
    keyed.post("/v1/responses")(endpoints.responses)
    keyed.get("/v1/models")(endpoints.models)
    keyed.get("/metrics")(endpoints.metrics)
    app.include_router(keyed)
    app.get("/health")(endpoints.health)
    for kind in (ApiError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refusal)
    if access.origins:
        app.add_middleware(CORSMiddleware, allow_origins=list(access.origins), allow_methods=["*"], allow_headers=["*"])
    return app
