"""Loads a running server that speaks OpenAI's API, ours or another: `python -m bench.serving`."""

import argparse
import json
import random
import statistics
import time
import urllib.request
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
TARGETS = {4: 800, 16: 3400, 64: 8400}  # tokens/s for so many clients, on an H100
ROUNDS = 3  # the last is reported


def _ask(url: str, model: str, words: int, tokens: int) -> tuple[float, int]:
    """The seconds to the first token, and the number of tokens. No two prompts share a prefix."""
    body = {
        "model": model,
        "prompt": " ".join(f"w{random.randrange(1000)}" for _ in range(words)),
        "max_tokens": tokens,
    }
    body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    request = urllib.request.Request(
        f"{url}/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    start = time.perf_counter()
    with urllib.request.urlopen(request) as response:
        events = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]
    return events[0][0] - start, json.loads(events[-1][1].removeprefix(b"data: "))["usage"]["completion_tokens"]


def measure(url: str, clients: int, words: int, tokens: int) -> dict[str, Any]:
    with urllib.request.urlopen(f"{url}/models") as response:
        model = json.load(response)["data"][0]["id"]
    with ThreadPoolExecutor(clients) as pool:
        for _ in range(ROUNDS):
            start = time.perf_counter()
            firsts, counts = zip(*pool.map(lambda _: _ask(url, model, words, tokens), range(clients)), strict=True)
            rate = sum(counts) / (time.perf_counter() - start)
    return {"clients": clients, "tokens_per_s": rate, "first_token_s": statistics.median(firsts)}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.serving", description=__doc__)
    parser.add_argument("--url", default="http://localhost:8000/v1")
    parser.add_argument("--words", type=int, default=16, help="of each prompt")
    parser.add_argument("--tokens", type=int, default=128, help="of each answer")
    parser.add_argument("--out", type=Path, metavar="FILE.json")
    options, rows = parser.parse_args(argv), []
    for clients, target in TARGETS.items():
        rows.append(row := measure(options.url, clients, options.words, options.tokens))
        first = f"first token after {row['first_token_s'] * 1e3:.0f} ms"
        print(f"{clients} clients: {row['tokens_per_s']:.0f} tokens/s (target {target}), {first}", flush=True)
    if options.out:
        header = {"format_version": FORMAT_VERSION, "words": options.words, "tokens": options.tokens}
        options.out.write_text(json.dumps(header | {"rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
