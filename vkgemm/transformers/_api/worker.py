"""The model's process, and the server's handle on it."""

import asyncio
import pickle
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from queue import Empty
from typing import NamedTuple, cast

import vkgemm as vg
from vkgemm.transformers._api.grammars import Vocabulary
from vkgemm.transformers._generation.stopping import end_tokens
from vkgemm.transformers._loading.load import adapters_for, load, unwrapped
from vkgemm.transformers._loading.processors import tokenizer_in
from vkgemm.transformers._serving.engine import Engine, Message
from vkgemm.transformers._serving.requests import Load, Report, Sizes


class Loading(NamedTuple):
    """The arguments of `load`."""

    name_or_path: str
    format: str | None
    tokenizer: str | None
    kv_format: str
    activations: str | None
    max_memory: str | None
    device_map: str | None
    draft: str | None


class Child(NamedTuple):
    """A process that runs `work`, and this one's ends of its pipes."""

    process: BaseProcess
    inbox: Connection
    reports: Connection


class _Inbox:
    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def get(self, block: bool) -> Message:
        if not (block or self._pipe.poll()):
            raise Empty
        return cast(Message, pickle.loads(self._pipe.recv_bytes()))


def work(inbox: Connection, reports: Connection) -> None:
    """It is first told what to load. It sends a report once it is ready, and the cause as text if it fails."""
    try:
        loading, adapters, sizes = cast(tuple[Loading, list[str], Sizes], inbox.recv())
        additions = adapters_for(loading.name_or_path, adapters)
        model, codec = load(**loading._asdict())
        model, tokenizer = unwrapped(model), tokenizer_in(codec)
        vocabulary = Vocabulary(tokenizer, end_tokens(model.generation_config, tokenizer))
        engine = Engine(model, sizes, vocabulary, [unwrapped(each.on_twin_of(model)) for each in additions])
        engine.warm_up(when_idle=True)
        for each in (signal.SIGINT, signal.SIGTERM):  # the server says when to stop, once its requests have ended
            signal.signal(each, signal.SIG_IGN)
        reports.send(Report([], engine.load))
        engine.run(_Inbox(inbox), reports.send)
    except (EOFError, BrokenPipeError, KeyboardInterrupt):  # the server has gone
        pass
    except Exception as error:
        is_explained = isinstance(error, OSError | ValueError | RuntimeError | vg.VkgemmError) and str(error)
        reports.send(str(error) if is_explained else f"{type(error).__name__}: {error}")


class Worker:
    def __init__(self, child: Child, loading: Loading, adapters: list[str], sizes: Sizes) -> None:
        """The model starts to load."""
        self._process, self._inbox, self._reports = child
        with suppress(BrokenPipeError):  # the next read says that it has ended
            self._inbox.send((loading, adapters, sizes))
        self._sender = ThreadPoolExecutor(1)  # a long prompt fills the pipe until the engine's step ends
        self.load = Load()

    def wait_until_ready(self) -> None:
        if isinstance(first := self._receive(), str):
            raise vg.VkgemmError(first)
        self.load = first.load

    def _receive(self) -> Report | str:
        try:
            return cast(Report | str, self._reports.recv())
        except (EOFError, OSError):
            self._process.join(5)
            return f"the model's process has ended, with status {self._process.exitcode}"

    def listen(self, on_report: Callable[[Report], None], on_end: Callable[[str], None]) -> None:
        """Both are called in this event loop."""
        loop = asyncio.get_running_loop()

        def forward() -> None:
            with suppress(RuntimeError):  # the loop has closed
                while not isinstance(received := self._receive(), str):
                    self.load = received.load
                    loop.call_soon_threadsafe(on_report, received)
                loop.call_soon_threadsafe(on_end, received)

        threading.Thread(target=forward, daemon=True).start()

    def send(self, message: Message) -> None:
        self._sender.submit(lambda: self._inbox.send_bytes(pickle.dumps(message)))

    def close(self) -> None:
        self.send(None)
        self._process.join(10)
        self._process.kill()
        self._sender.shutdown()
