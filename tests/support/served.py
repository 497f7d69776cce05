"""`vkgemm serve` in a process of its own, with OpenAI's own client."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from typing import NamedTuple

import openai

NAME = "tiny"


class Served(NamedTuple):
    process: subprocess.Popen
    port: int
    client: openai.OpenAI

    def ask(self, content, **options):
        messages, options = [{"role": "user", "content": content}], {"max_tokens": 8, "temperature": 0} | options
        return self.client.chat.completions.create(model=NAME, messages=messages, **options)

    def answer(self, content, **options):
        return self.ask(content, **options).choices[0].message.content


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return unused.getsockname()[1]


@contextmanager
def listening(command, port, **options):
    url = f"http://127.0.0.1:{port}/v1"
    client = openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=600)
    with subprocess.Popen(command, **options) as process, client:
        try:
            for _ in range(2400):
                assert process.poll() is None
                with suppress(openai.APIConnectionError):
                    client.models.list()
                    break
                time.sleep(0.25)
            yield Served(process, port, client)
        finally:
            process.terminate()


def serving(model, flags, **options):
    port = free_port()
    command = [sys.executable, "-m", "vkgemm", "serve", model, *f"--name {NAME} --port {port} {flags}".split()]
    return listening(command, port, **options)
