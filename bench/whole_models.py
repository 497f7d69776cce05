"""Times popular models' shapes through `load` and `generate`, beside llama-bench: `python -m bench.whole_models`."""

import argparse
import gc
import json
import math
import shlex
import statistics
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import cast

import torch

import vkgemm as vg
import vkgemm.torch
from bench.model import run_llama_bench
from bench.synthetic_files import MODELS, write_file
from bench.torch_models import seconds_of, warm_up
from vkgemm.transformers import load

FORMAT_VERSION = 1
PARTS = ("generation", "sampled", "prompt", "late", "padded")
SAMPLED = {"do_sample": True, "temperature": 0.7, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.1}
SHORT_PROMPT, LONG_PROMPT, NEW_TOKENS, FEWEST_TOKENS, PADDED_ROWS = 16, 8192, 128, 4, 4
REPEATS, ENOUGH_S = 3, 3.0  # a slow model gets fewer tokens and fewer repeats
VK = torch.get_device_module("vk")

Figures = dict[str, float]

# On an H100. A model with no target for a rate should reach a multiple of llama.cpp's.
TARGETS: dict[str, Figures] = {
    "llama3-8b": {"generation": 360, "prompt": 16_440, "padded_generation": 900},
    "qwen3-0.6b": {"generation": 800, "prompt": 66_430},
    "gemma3-12b": {"generation": 180, "prompt": 10_480, "prompt_extra_gb": 1.4},
    "qwen3-30b-a3b": {"generation": 340, "prompt": 17_300},
    "gpt-oss-20b": {"generation": 420, "prompt": 19_220},
    "qwen3.5-9b": {"generation": 280, "prompt": 15_000},
    "qwen3.5-35b-a3b": {"generation": 290, "prompt": 13_000},
}
WITHIN_MEMORY: dict[tuple[str, str], Figures] = {("qwen3.5-35b-a3b", "12GB"): {"generation": 85, "prompt": 3_500}}
TIMES_LLAMA_CPP, SHARE_OF_GREEDY, MOST_MEMORY_OVER_FILE = 1.3, 0.95, 1.1
UPPER_BOUNDS = ("memory_over_file", "prompt_extra_gb")


def median_seconds(call: Callable[[], object]) -> float:
    warm_up(call, VK)
    times: list[float] = []
    while len(times) < REPEATS and sum(times) < ENOUGH_S:
        times.append(seconds_of(call, VK))
    return statistics.median(times)


class Workloads:
    """Each part gives its figures by their names in the file."""

    def __init__(
        self,
        path: Path,
        long_prompt: int,
        new_tokens: int,
        activations: str | None = None,
        max_memory: str | None = None,
        adapter: Path | None = None,
    ) -> None:
        self._file_bytes, self._long_prompt, self._new_tokens = path.stat().st_size, long_prompt, new_tokens
        self._held_before = VK.memory_allocated()
        # With no drafts, since random weights repeat themselves.
        model = load(path, draft=None, activations=activations, max_memory=max_memory, adapter=adapter)[0]
        never = model.config.vocab_size  # an end that is checked for, and never comes
        self._generate = partial(cast(Callable[..., object], model.generate), eos_token_id=never, pad_token_id=0)

    def generation(self) -> Figures:
        generate = partial(self._generate, **random_prompts(SHORT_PROMPT))
        figures = {"generation": self._rate(generate), "dispatches": _dispatches(generate)}
        return figures | {"memory_over_file": (VK.memory_allocated() - self._held_before) / self._file_bytes}

    def sampled(self) -> Figures:
        generate = partial(self._generate, **random_prompts(SHORT_PROMPT), **SAMPLED)
        return {"sampled_generation": self._rate(generate), "sampled_dispatches": _dispatches(generate)}

    def prompt(self) -> Figures:
        call = partial(self._generate, **random_prompts(self._long_prompt), max_new_tokens=1)
        held = VK.memory_allocated()
        VK.reset_peak_memory_stats()
        call()
        rate = self._long_prompt / median_seconds(call)
        return {"prompt": rate, "prompt_extra_gb": (VK.max_memory_allocated() - held) / 1e9}

    def late(self) -> Figures:
        """Other attention kernels serve a cache that holds thousands of tokens."""
        generate, counts = partial(self._generate, **random_prompts(self._long_prompt // 4)), (1, 4 * self._new_tokens)
        first, last = (median_seconds(partial(generate, max_new_tokens=count)) for count in counts)
        return {"late_generation": (counts[1] - 1) / (last - first)}

    def padded(self) -> Figures:
        lengths = [SHORT_PROMPT - 3 * row for row in range(PADDED_ROWS)]
        return {"padded_generation": PADDED_ROWS * self._rate(partial(self._generate, **random_prompts(*lengths)))}

    def _rate(self, generate: Callable[..., object]) -> float:
        """Steps a second, with the short prompt's time included."""
        briefly = partial(generate, max_new_tokens=FEWEST_TOKENS)
        step_s = min(seconds_of(briefly, VK) for _ in range(4)) / FEWEST_TOKENS  # the first ones record and capture
        count = max(FEWEST_TOKENS, min(self._new_tokens, int(ENOUGH_S / step_s)))
        return count / median_seconds(partial(generate, max_new_tokens=count))


def random_prompts(*lengths: int) -> dict[str, torch.Tensor]:
    """Random prompts, padded on the left, as a tokenizer gives them."""
    longest = max(lengths)
    mask = (torch.arange(longest) >= longest - torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(1, 512, mask.shape, generator=torch.Generator().manual_seed(0)) * mask
    return {"input_ids": ids.to("vk"), "attention_mask": mask.to("vk")}


def _dispatches(generate: Callable[..., object]) -> float:
    """Those of one token: what a longer answer adds."""

    def count(tokens: int) -> int:
        with vg.default_device().profile() as profile:
            generate(max_new_tokens=tokens)
        return len(profile.events)

    return (count(2 * FEWEST_TOKENS) - count(FEWEST_TOKENS)) / FEWEST_TOKENS


def _measure(path: Path, options: argparse.Namespace) -> Iterator[Figures]:
    sizes = (2 * SHORT_PROMPT, 2 * FEWEST_TOKENS) if options.small else (LONG_PROMPT, NEW_TOKENS)
    parts = [part for part in PARTS if part in (options.parts or PARTS)]
    if options.llama_bench:  # first, while the device is empty
        peer = run_llama_bench(options.llama_bench, path, *sizes, more=shlex.split(options.llama_flags))
        if not (peer["gpu_info"] or options.small):
            raise RuntimeError("llama-bench found no GPU")
        yield {f"llama_cpp_{name}": peer[f"{name}_tokens_per_s"] for name in ("generation", "prompt")}
    workloads = Workloads(path, *sizes, options.activations, options.max_memory)
    for part in parts:
        yield getattr(workloads, part)()


def _line(model: str, name: str, figures: Figures, max_memory: str | None) -> str:
    """A figure beside its target, if it has one."""
    targets = {rate: TIMES_LLAMA_CPP * figures.get(f"llama_cpp_{rate}", 0) for rate in ("generation", "prompt")}
    targets["sampled_generation"] = SHARE_OF_GREEDY * figures.get("generation", 0)
    targets |= {"memory_over_file": MOST_MEMORY_OVER_FILE, **TARGETS.get(model, {})}
    targets = targets if max_memory is None else WITHIN_MEMORY.get((model, max_memory), {})
    figure, line = figures[name], f"{model:<18}{name:<22}{figures[name]:>10,g}"
    if not (target := targets.get(name)):
        return line
    is_met = figure <= target if name in UPPER_BOUNDS else figure >= target
    return f"{line}   target {rounded(target):,g}: {'met' if is_met else 'MISSED'}"


def rounded(figure: float) -> float:
    """To three significant digits, or to a whole number if that keeps more."""
    return round(figure) if figure >= 100 or not figure else round(figure, 2 - math.floor(math.log10(abs(figure))))


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.whole_models", description=__doc__)
    parser.add_argument("--only", choices=MODELS, nargs="+", action="extend", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--parts", choices=PARTS, nargs="+", action="extend", help="default: all")
    parser.add_argument("--llama-bench", type=Path, metavar="PATH", help="without it, only vkgemm is measured")
    parser.add_argument("--activations", choices=["int8"], help="as for load, on a GPU with no matrices")
    parser.add_argument("--max-memory", metavar="SIZE", help="as for load, as in 12GB")
    parser.add_argument("--llama-flags", default="", metavar="FLAGS", help="more of them; the best of a list counts")
    parser.add_argument("--folder", type=Path, help="keeps the files there, and reuses those that it has")
    parser.add_argument("--write-only", action="store_true", help="writes the files to --folder, and times nothing")
    parser.add_argument("--small", action="store_true", help="tiny shapes, for a try on a CPU driver")
    parser.add_argument("--out", type=Path, metavar="FILE.json", help="rewritten after each part")
    options = parser.parse_args(argv)
    if options.write_only and (not options.folder or options.parts or options.llama_bench or options.out):
        parser.error("--write-only needs --folder, and takes no --parts, --llama-bench or --out")
    if options.llama_bench and not options.llama_bench.is_file():
        parser.error(f"--llama-bench: there is no file {options.llama_bench}")
    if options.llama_flags and not options.llama_bench:
        parser.error("--llama-flags needs --llama-bench")
    if options.out and not options.out.parent.is_dir():
        parser.error(f"--out: there is no folder {options.out.parent}")
    return options


def _files(options: argparse.Namespace) -> Iterator[tuple[str, Path]]:
    """Each model's file. Without a folder, only one is on the disk at a time."""
    for model in options.only or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(options.folder or scratch, f"{model}{'-small' if options.small else ''}.gguf")
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                write_file(path, MODELS[model].shrunk() if options.small else MODELS[model])
            yield model, path


def main(argv: Sequence[str] | None = None) -> int:
    options, has_failed = _parse(argv), False
    rows: dict[str, Figures] = {}
    on_cpu_before = vkgemm.torch.fallbacks()
    for model, path in _files(options):
        if options.write_only:
            print(path)
            continue
        try:
            for figures in _measure(path, options):
                rows.setdefault(model, {}).update({name: rounded(each) for name, each in figures.items()})
                print(*(_line(model, name, rows[model], options.max_memory) for name in figures), sep="\n", flush=True)
                if options.out:
                    listed = [{"model": name, **row} for name, row in rows.items()]
                    results = {"format_version": FORMAT_VERSION, "device": VK.get_device_name(), "rows": listed}
                    results |= {"max_memory": options.max_memory, "llama_flags": options.llama_flags}
                    options.out.write_text(json.dumps(results, indent=1) + "\n")
        except Exception:  # the other models are still worth timing
            traceback.print_exc()
            has_failed = True
        gc.collect()
        VK.empty_cache()
    if on_cpu := vkgemm.torch.fallbacks() - on_cpu_before:
        print(f"These operators ran on the CPU: {on_cpu}", file=sys.stderr)
    return int(has_failed or bool(on_cpu))


if __name__ == "__main__":
    sys.exit(main())
