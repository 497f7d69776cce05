"""Standard input for `vkgemm chat`: a pipe, or keys for the real line editor, which draws nothing but "> "."""

import asyncio
import io
import sys
from contextlib import contextmanager

import prompt_toolkit
import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input

CTRL_D, LEFT, UP, PASTED = "\x04", "\x1b[D", "\x1b[A", "\x1b[200~{}\x1b[201~"  # as a terminal sends them


@contextmanager
def standard_input(typed=None, piped=""):
    """Enter follows each of `typed`, and Ctrl-D the last."""
    stdin = io.TextIOWrapper(io.BytesIO(piped.encode()), "utf-8")
    stdin.isatty = lambda: typed is not None
    lines, read = [*(f"{line}\r" for line in typed or ()), CTRL_D], prompt_toolkit.PromptSession.prompt

    async def type_line():
        for _ in range(20):  # turns of the loop, in which the editor loads its history
            await asyncio.sleep(0)
        keys.send_text(lines.pop(0))

    def prompt(session):
        print("> ", end="")
        return read(session, pre_run=lambda: session.app.create_background_task(type_line()))

    with pytest.MonkeyPatch.context() as patch, create_pipe_input() as keys, create_app_session(keys):
        patch.setattr(sys, "stdin", stdin)
        patch.setattr(prompt_toolkit.PromptSession, "prompt", prompt)
        patch.setattr(prompt_toolkit.output, "create_output", lambda **_: prompt_toolkit.output.DummyOutput())
        yield
