"""Loads a server that speaks OpenAI's API, ours or another: `python -m bench.serving`."""

import argparse
import json
import random
import shlex
import statistics
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

FORMAT_VERSION = 1
PARTS = ("clients", "turn", "schema")
# On an H100. One client should be within 5% of `generate`.
TARGETS = """\
llama3-8b: 3,400 and 8,400 tokens/s for 16 and 64 clients; an open port after 30 s, or 15 with warm caches
qwen3-30b-a3b: 2,000 and 5,000
qwen3.5-35b-a3b: 1,600 and 4,000; a turn's first token after 0.15 s
a schema costs under 10%"""
CLIENTS, SCHEMA_CLIENTS, TURN_TOKENS = (1, 4, 16, 64), 16, 200
ROUNDS = 3  # the last is reported
_ENTRY = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 20}, "age": {"type": "integer"}}}
SCHEMA = {"type": "array", "minItems": 64, "items": _ENTRY | {"required": ["name", "age"]}}  # longer than an answer

Body = dict[str, object]
Row = dict[str, str | float]


class Client:
    def __init__(self, url: str) -> None:
        self._url = url
        with urllib.request.urlopen(f"{url}/models") as response:
            self._model = json.load(response)["data"][0]["id"]

    def is_warming(self) -> bool:
        """Only our server says so."""
        with suppress(urllib.error.HTTPError), urllib.request.urlopen(self._url.replace("/v1", "/metrics")) as response:
            return any(line.startswith(b"vkgemm_warm_ups ") and float(line.split()[1]) for line in response)
        return False

    def ask(self, body: Mapping[str, object]) -> tuple[float, int]:
        """The seconds to the first token, and the number of tokens."""
        streaming = {"model": self._model, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        url = f"{self._url}{'/chat' * ('messages' in body)}/completions"
        request = urllib.request.Request(url, json.dumps(streaming | dict(body)).encode())
        request.add_header("Content-Type", "application/json")
        start = time.perf_counter()
        with urllib.request.urlopen(request) as response:
            events = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]
        return events[0][0] - start, json.loads(events[-1][1].removeprefix(b"data: "))["usage"]["completion_tokens"]

    def crowd(self, name: str, clients: int, new_body: Callable[[], Body]) -> Row:
        with ThreadPoolExecutor(clients) as pool:
            for _ in range(ROUNDS):
                bodies, start = [new_body() for _ in range(clients)], time.perf_counter()
                firsts, counts = zip(*pool.map(self.ask, bodies), strict=True)
                rate = sum(counts) / (time.perf_counter() - start)
        return {"name": name, "clients": clients, "tokens_per_s": rate, "first_token_s": statistics.median(firsts)}


def measure(client: Client, parts: Sequence[str], words: int, tokens: int, history: int) -> Iterator[Row]:
    def text() -> str:  # no two share a prefix
        return " ".join(f"w{random.randrange(1000)}" for _ in range(words))

    def prompt() -> list[int]:  # as tokens, so that every server gets as many
        return random.choices(range(100, 200), k=words)

    def chat() -> Body:
        return {"messages": [{"role": "user", "content": text()}], "max_tokens": tokens}

    for clients in CLIENTS if "clients" in parts else ():
        yield client.crowd("completions", clients, lambda: {"prompt": prompt(), "max_tokens": tokens})
    if "turn" in parts:
        ids = random.choices(range(100, 200), k=history + ROUNDS * TURN_TOKENS)
        waits = [
            client.ask({"prompt": ids[:end], "max_tokens": 1})[0] for end in range(history, len(ids) + 1, TURN_TOKENS)
        ]
        yield {"name": "history", "first_token_s": waits[0]}
        yield {"name": "turn", "first_token_s": waits[-1]}
    if "schema" in parts:
        wanted = {"type": "json_schema", "json_schema": {"name": "people", "schema": SCHEMA}}
        yield client.crowd("chat", SCHEMA_CLIENTS, chat)
        yield client.crowd("schema", SCHEMA_CLIENTS, lambda: chat() | {"response_format": wanted})


def _start(command: str, url: str, stack: ExitStack) -> Iterator[Row]:
    """The seconds from the command to an open port, to a first answer, and to the end of any warm-up."""
    start = time.perf_counter()
    process = stack.enter_context(subprocess.Popen(shlex.split(command)))
    stack.callback(process.terminate)
    while not (client := _client_at(url)):
        if process.poll() is not None:
            raise SystemExit(f"the server ended with status {process.returncode}")
        time.sleep(0.1)
    yield {"name": "start", "seconds": time.perf_counter() - start}
    client.ask({"prompt": "w1 w2 w3", "max_tokens": 2})
    yield {"name": "first_answer", "seconds": time.perf_counter() - start}
    while client.is_warming():
        time.sleep(0.1)
    yield {"name": "warm", "seconds": time.perf_counter() - start}


def _client_at(url: str) -> Client | None:
    with suppress(urllib.error.URLError):
        return Client(url)
    return None


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.serving", description=__doc__)
    parser.add_argument("--url", default="http://localhost:8000/v1")
    parser.add_argument("--start", metavar="COMMAND", help="start the server, and time that too")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--words", type=int, default=16, help="of each prompt; a completion's are single tokens")
    parser.add_argument("--tokens", type=int, default=128, help="of each answer")
    parser.add_argument("--history", type=int, default=30_000, help="the tokens before the turns")
    parser.add_argument("--out", type=Path, metavar="FILE.json")
    options = parser.parse_args(argv)
    with ExitStack() as stack:
        rows = list(_start(options.start, options.url, stack)) if options.start else []
        rows += measure(Client(options.url), options.only, options.words, options.tokens, options.history)
    for row in rows:
        print(*(each if isinstance(each, str) else f"{name}={each:.4g}" for name, each in row.items()))
    print(f"Targets:\n{TARGETS}")
    if options.out:
        header = {"format_version": FORMAT_VERSION, "words": options.words, "tokens": options.tokens}
        options.out.write_text(json.dumps(header | {"history": options.history, "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
