"""Puts the server's errors in OpenAI's shape. Its client shows no cause from those that transformers writes."""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from transformers.cli.serving import chat_completion, completion, server, utils

_ERROR_EVENT = re.compile(r'^data: \{"error": (".*")\}$', re.MULTILINE)
_build_server = server.build_server


async def _refusal(_: Any, error: Exception) -> Any:
    return server.JSONResponse({"error": {"message": str(error), "type": "invalid_request_error"}}, status_code=400)


def _with_refusals(*args: Any, **kwargs: Any) -> Any:
    app = _build_server(*args, **kwargs)
    app.add_exception_handler(ValueError, _refusal)
    return app


def _event_stream(events: AsyncGenerator[str, None], **options: Any) -> Any:
    async def reshaped() -> AsyncGenerator[str, None]:
        async with aclosing(events):  # which cancels the request of a client that has gone
            async for each in events:
                yield _ERROR_EVENT.sub(r'data: {"error": {"message": \1}}', each)

    return utils.EventStream(reshaped(), **options)


def reshape_errors() -> None:
    server.build_server = _with_refusals
    chat_completion.EventStream = completion.EventStream = _event_stream
