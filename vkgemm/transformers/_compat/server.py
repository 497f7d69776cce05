"""transformers' server, with a public method for each private one that we replace, and its errors in OpenAI's shape."""

import re
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from fastapi import FastAPI
from fastapi.responses import JSONResponse
from transformers.cli.serve import Serve
from transformers.cli.serving import chat_completion, completion, model_manager, server, utils
from transformers.cli.serving.model_manager import ModelLoader
from transformers.cli.serving.utils import GenerateRunner
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from vkgemm.torch._compat import patch

__all__ = [
    "BatchRunner",
    "GenerateRunner",
    "ModelLoader",
    "Serve",
    "Settings",
    "patch_front_end",
    "serve_runners",
]

Settings = dict[str, object]  # of one request, under the names of a generation config
_ERROR_EVENT = re.compile(r'^data: \{"error": (".*")\}$', re.MULTILINE)
_build_server: Callable[..., FastAPI] = server.build_server


class BatchRunner(utils.CBGenerateRunner):
    """Hands a request's options to the manager as they are, where transformers keeps only a few."""

    def enqueue(self, request_id: int, inputs: dict[str, list[int]], options: Settings, stream: bool) -> None:
        super().generate(request_id, inputs, {"options": options}, stream)

    def _build_continuous_batching_kwargs(self, generation_kwargs: dict[str, Settings]) -> Settings:
        return generation_kwargs["options"]

    def must_stop(self, request_id: int, tokens: list[int]) -> bool:
        """Whether an answer ends with these tokens. It is asked at each one only if the request streams."""
        raise NotImplementedError

    def client_streams(self, request_id: int) -> bool | None:
        """None if that is as the request was submitted."""
        raise NotImplementedError

    def _collect_output(
        self, output: GenerationOutput, ids: list[int], tokens: list[int], finished: list[tuple[int, object]]
    ) -> None:
        request_id = int(output.request_id)
        if (entry := self.active_requests.get(request_id)) and (streams := self.client_streams(request_id)) is not None:
            entry[0] = streams
            if self.must_stop(request_id, output.generated_tokens):
                self.manager.cancel_request(output.request_id)
                output.status = RequestStatus.FINISHED
        super()._collect_output(output, ids, tokens, finished)


def serve_runners(runner_for: Callable[..., object]) -> None:
    """For the model's process: what it calls in place of the class of its batch runner."""
    patch(model_manager, "CBGenerateRunner", runner_for)


def patch_front_end() -> None:
    """For the process that speaks HTTP."""
    patch(model_manager, "EngineClient", _EngineClient)
    patch(server, "build_server", _with_refusals)
    for module in (chat_completion, completion):
        patch(module, "EventStream", _event_stream)


class _EngineClient(model_manager.EngineClient):
    async def _send_request(
        self, method: str, args: tuple[dict[str, object], ...], streamer: utils.Detokenizer | None = None
    ) -> object:
        """Cuts `max_tokens` in place, so that an answer that fills the context is reported as cut short."""
        if method == "generate" and (context := self.generation_state.context_length(self.model_config)):
            inputs, settings = args
            if not isinstance(most := settings["max_new_tokens"], int) or most < 1:
                raise ValueError(f"max_tokens must be a positive integer, not {most!r}")
            settings["max_new_tokens"] = min(most, context - utils.prompt_length(inputs))
        try:
            return await super()._send_request(method, args, streamer)
        except RuntimeError as error:
            if type(error) is RuntimeError:  # the server would keep the cause to itself, and clients would retry
                raise ValueError(str(error)) from None
            raise


async def _refusal(request: object, error: Exception) -> JSONResponse:
    """OpenAI's client shows no cause from the errors that transformers writes."""
    return JSONResponse({"error": {"message": str(error), "type": "invalid_request_error"}}, status_code=400)


def _with_refusals(*args: object, **kwargs: object) -> FastAPI:
    app = _build_server(*args, **kwargs)
    app.add_exception_handler(ValueError, _refusal)
    return app


def _event_stream(events: AsyncGenerator[str, None], **options: object) -> object:
    async def reshaped() -> AsyncGenerator[str, None]:
        async with aclosing(events):  # which cancels the request of a client that has gone
            async for each in events:
                yield _ERROR_EVENT.sub(r'data: {"error": {"message": \1}}', each)

    respond: Callable[..., object] = utils.EventStream
    return respond(reshaped(), **options)
