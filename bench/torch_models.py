"""Times transformers' models with random weights, on "vk" or on CUDA: `python -m bench.torch_models`."""

import argparse
import gc
import importlib
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import vkgemm as vg

FORMAT_VERSION = 1
MOST_MEMORY = 1.15  # times CUDA's peak
MOST_FIRST_CALL_S = 30  # of compiled generation
WARMUP_S = 0.5
PROMPT, NEW_TOKENS = 512, 64
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 128}
SMALL |= {"num_attention_heads": 8}


class Row(NamedTuple):
    name: str
    target: float  # on an H100
    call: Callable[[], Any]
    tokens: int = 0  # if given, the figure is tokens/s, and otherwise ms


class Workloads:
    """Each method builds its model only when its rows are asked for."""

    def __init__(self, device: str, is_small: bool) -> None:
        self.device, self.is_small = device, is_small
        self.backend: dict[str, Any] = {"backend": "vkgemm", "mode": None} if device == "vk" else {}

    def bert(self) -> Iterator[Row]:
        model, x = self._model("Bert", "AutoModel", torch.float16), self._ids(32, 128)
        yield Row("BERT-base float16", 9, partial(model, x))
        yield Row("BERT-base float16, compiled", 5.5, partial(torch.compile(model, **self.backend), x))
        yield Row("BERT-base float32", 16, partial(model.float(), x))

    def llama_8b(self) -> Iterator[Row]:
        model, prompt = self._llama(4096, 14336, 32, is_tied=False), self._ids(1, PROMPT)
        yield Row("Llama 8B prompt", 12_000, partial(model, prompt, logits_to_keep=1), prompt.numel())
        count = 3 if self.is_small else NEW_TOKENS
        options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        generate = partial(model.generate, self._ids(1, 16), **options)
        yield Row("Llama 8B generate", 30, generate, count)
        config: Any = transformers.CompileConfig(**self.backend)  # its private field is annotated as None
        config._compile_all_devices = True
        compiled = partial(generate, cache_implementation="static", compile_config=config)
        yield Row("Llama 8B generate, compiled", 135, compiled, count)

    def training(self) -> Iterator[Row]:
        model, x = self._llama(2048, 8192, 16, is_tied=True).train(), self._ids(4, PROMPT)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)

        def step() -> None:
            with torch.enable_grad():
                model(x, labels=x).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        yield Row("Llama 1B training step", 110, step)

    def _llama(self, width: int, inner: int, layers: int, is_tied: bool) -> Any:
        sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": 128256}
        sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": is_tied}
        return self._model("Llama", "AutoModelForCausalLM", torch.bfloat16, **sizes)

    def _model(self, family: str, kind: str, dtype: Any, **sizes: Any) -> Any:
        config = getattr(transformers, f"{family}Config")(**sizes | (SMALL if self.is_small else {}))
        with torch.device(self.device):
            return getattr(transformers, kind).from_config(config, dtype=dtype).eval()

    def _ids(self, batch: int, length: int) -> Any:
        return torch.randint(100, (1, 8) if self.is_small else (batch, length), device=self.device)


def seconds_of(call: Callable[[], Any], device: Any) -> float:
    device.synchronize()
    start = time.perf_counter()
    call()
    device.synchronize()
    return time.perf_counter() - start


def warm_up(call: Callable[[], Any], device: Any) -> None:
    """Until the best kernels have compiled, and the GPU has raised its clock."""
    spent = 0.0
    while spent < WARMUP_S:
        is_compiling = device is not torch.cuda and vg.default_device().compiling
        spent = (spent + seconds_of(call, device)) * (not is_compiling)


def measure(row: Row, device: Any, repeats: int) -> dict[str, Any]:
    first_s = seconds_of(row.call, device)
    gc.collect()
    warm_up(row.call, device)
    device.reset_peak_memory_stats()
    median = statistics.median(seconds_of(row.call, device) for _ in range(repeats))
    figure = {"tokens_per_s": row.tokens / median} if row.tokens else {"ms": median * 1e3}
    peak = device.max_memory_allocated()
    return {"name": row.name, **figure, "target": row.target, "first_call_s": first_s, "peak_bytes": peak}


def described(row: dict[str, Any], peer: dict[str, Any] | None) -> str:
    unit = "ms" if "ms" in row else "tokens_per_s"
    text = (
        f"{row['name']:<30}{row[unit]:10.1f} {unit:<13}target {row['target']:<7}first call {row['first_call_s']:.1f} s"
    )
    if peer:
        text += f"; CUDA {peer[unit]:.1f}, and {row['peak_bytes'] / peer['peak_bytes']:.2f} times its peak memory"
    return text


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.torch_models", description=__doc__)
    parser.add_argument("--device", choices=("vk", "cuda"), default="vk")
    parser.add_argument("--only", choices=("bert", "llama_8b", "training"), action="append", help="may be repeated")
    parser.add_argument("--peer", type=Path, metavar="FILE.json", help="the results of a run on CUDA")
    parser.add_argument("--small", action="store_true", help="tiny shapes, for a try on a CPU driver")
    parser.add_argument("--out", type=Path, metavar="FILE.json")
    options = parser.parse_args(argv)
    peers = {row["name"]: row for row in json.loads(options.peer.read_bytes())["rows"]} if options.peer else {}
    # The import would break CUDA's backward pass.
    ours = importlib.import_module("vkgemm.torch") if options.device == "vk" else None
    device, workloads, rows = getattr(torch, options.device), Workloads(options.device, options.small), []
    with torch.no_grad():
        for name in options.only or ("bert", "llama_8b", "training"):
            for row in getattr(workloads, name)():
                rows.append(measure(row, device, 1 if options.small else 3))
                print(described(rows[-1], peers.get(row.name)), flush=True)
            torch.compiler.reset()
    print(f"further targets: {MOST_MEMORY} times CUDA's memory, and compiled generation after {MOST_FIRST_CALL_S} s")
    if options.out:
        header = {"format_version": FORMAT_VERSION, "device": device.get_device_name(), "torch": str(torch.__version__)}
        options.out.write_text(json.dumps(header | {"rows": rows}, indent=1) + "\n")
    if ours and ours.fallbacks():
        print(f"these ran on the CPU: {', '.join(ours.fallbacks())}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
