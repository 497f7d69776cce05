"""A whole model beside llama-bench, on one generated file: `python -m bench.model --llama-bench PATH --out FILE`."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

import vkgemm as vg
from bench.synthetic_files import Shapes, write_file
from examples.llama import from_gguf
from examples.llama.checkpoint import Config
from examples.llama.model import Model
from vkgemm._bench.pacing import WAKING_WARMUP_S

FORMAT_VERSION = 1
PROMPT_TOKENS, GENERATED_TOKENS, REPEATS = 512, 128, 3
PROMPT_ROUNDS = 10
GENERATION_TARGET, PROMPT_TARGET, MEMORY_TARGET, REPLAY_TARGET_US = 1.5, 1.3, 1.15, 100.0

LLAMA_3_8B = Config(32, 4096, 14336, 32, 8, 128, context=8192, eps=1e-5, rope_base=5e5, rope_style="adjacent")
SMALL = replace(LLAMA_3_8B, layers=2, width=256, ffn_width=512, heads=4, kv_heads=2, head_dim=64)
LLAMA_3_VOCABULARY, SMALL_VOCABULARY = 128256, 1024


def write_model(path: Path, config: Config = LLAMA_3_8B, vocabulary: int = LLAMA_3_VOCABULARY) -> None:
    """Random Q4_K weights and a Q6_K output."""
    c = config
    shapes = Shapes("llama", c.layers, c.width, c.ffn_width, c.heads, c.kv_heads, c.head_dim, vocabulary)
    write_file(path, replace(shapes, is_mixed=False, context=c.context, rope_base=c.rope_base))


def load_model(path: Path, device: vg.Device | None = None) -> Model:
    return Model(from_gguf.load(path), PROMPT_TOKENS + GENERATED_TOKENS, device)


def _rate(model: Model, tokens: int, run: Callable[[], object]) -> float:
    """The mean tokens/s of `run`, which waits for its result, from an empty context each time."""

    def seconds() -> float:
        model.reset()
        model.device.synchronize()
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    seconds()  # compiles the pipelines, while the device idles
    warm = 0.0
    while warm < WAKING_WARMUP_S:
        warm += seconds()
    return statistics.mean(tokens / seconds() for _ in range(REPEATS))


def prompt_rate(model: Model) -> float:
    ids = np.random.default_rng(0).integers(0, len(model.table), PROMPT_TOKENS).tolist()

    def run() -> None:
        model.prefill(ids)
        model.token.numpy()

    return _rate(model, PROMPT_TOKENS, run)


def generation_rate(model: Model) -> float:
    def run() -> None:
        for _ in range(GENERATED_TOKENS):
            model.step()
            model.token.numpy()

    return _rate(model, GENERATED_TOKENS, run)


def replay_microseconds(model: Model) -> float:
    """The median host time to submit one decode step to an idle device."""
    graph, times = model.graph, []
    model.reset()
    for _ in range(GENERATED_TOKENS // 4):
        model.device.synchronize()
        start = time.perf_counter()
        graph.replay()
        times.append(time.perf_counter() - start)
    model.reset()
    return statistics.median(times) * 1e6


def measure(model: Model) -> dict[str, float]:
    figures = {
        "prompt_tokens_per_s": prompt_rate(model),
        "generation_tokens_per_s": generation_rate(model),
        "replay_us": replay_microseconds(model),
        "reserved_bytes": model.device.memory().reserved,
        "cache_bytes": sum(layer.cache.k.nbytes + layer.cache.v.nbytes for layer in model.layers),
    }
    if not np.isfinite(model.logits.numpy()).all():
        raise RuntimeError("the logits are not finite, so the timings mean nothing")
    return figures


def run_llama_bench(
    program: Path,
    path: Path,
    prompt_tokens: int = PROMPT_TOKENS,
    new_tokens: int = GENERATED_TOKENS,
    more: Sequence[str] = (),
) -> dict[str, Any]:
    """A short prompt runs several times and its best counts, because it is over before an idle GPU's clocks rise."""
    prompts = ",".join([str(prompt_tokens)] * (PROMPT_ROUNDS if prompt_tokens <= PROMPT_TOKENS else 1))
    options = f"-fa 1 -p {prompts} -n {new_tokens} -r {REPEATS} -o json".split() + list(more)
    done = subprocess.run([program.resolve(), "-m", path, *options], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"llama-bench ended with status {done.returncode}:\n{done.stderr[-2000:]}")
    tests = json.loads(done.stdout)
    prompt, generation = (
        max((test for test in tests if test[count]), key=lambda test: test["avg_ts"]) for count in ("n_prompt", "n_gen")
    )
    return {
        "prompt_tokens_per_s": prompt["avg_ts"],
        "generation_tokens_per_s": generation["avg_ts"],
        **{key: prompt[key] for key in ("build_number", "build_commit", "backends", "gpu_info")},
    }


def report(results: dict[str, Any]) -> str:
    """Each figure beside its target."""
    ours, peer = results["vkgemm"], results["llama_bench"]
    lines = [f"{results['device']}, {results['config']['layers']} layers"]

    def verdict(met: bool) -> str:
        return "met" if met else "MISSED"

    if peer:
        # With no Vulkan GPU llama-bench runs on the CPU, and says so only here.
        lines.append(f"llama-bench: {peer['backends']} on {peer['gpu_info'] or 'NO GPU, so the ratios mean nothing'}")
    for name, target in ("generation", GENERATION_TARGET), ("prompt", PROMPT_TARGET):
        key = f"{name}_tokens_per_s"
        lines.append(f"{name:<11}{ours[key]:>10,.1f} tokens/s")
        if peer:
            ratio = ours[key] / peer[key]
            lines[-1] += f", {ratio:.2f}x llama-bench's {peer[key]:,.1f}; target {target}x: {verdict(ratio >= target)}"
    ratio = ours["reserved_bytes"] / (results["file_bytes"] + ours["cache_bytes"])
    lines.append(
        f"{'memory':<11}{ours['reserved_bytes'] / 2**20:>10,.1f} MiB, {ratio:.3f}x the file plus the cache; "
        f"target {MEMORY_TARGET}x: {verdict(ratio <= MEMORY_TARGET)}"
    )
    lines.append(
        f"{'replay':<11}{ours['replay_us']:>10,.1f} us of host time; "
        f"target {REPLAY_TARGET_US:.0f} us: {verdict(ours['replay_us'] <= REPLAY_TARGET_US)}"
    )
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.model", description=__doc__)
    parser.add_argument("--llama-bench", type=Path, metavar="PATH", help="without it, only vkgemm is measured")
    parser.add_argument("--out", type=Path, metavar="FILE.json")
    parser.add_argument("--gguf", type=Path, metavar="FILE", help="keep the model here; if it exists, use it as it is")
    parser.add_argument("--layers", type=int, metavar="N")
    parser.add_argument("--small", action="store_true", help="tiny shapes, for a try on a CPU driver")
    args = parser.parse_args(argv)
    if args.llama_bench and not args.llama_bench.is_file():
        parser.error(f"--llama-bench: there is no file {args.llama_bench}")
    if args.out and not args.out.parent.is_dir():
        parser.error(f"--out: there is no folder {args.out.parent}")
    if args.layers is not None and args.layers < 1:
        parser.error("--layers must be at least 1")

    config, vocabulary = (SMALL, SMALL_VOCABULARY) if args.small else (LLAMA_3_8B, LLAMA_3_VOCABULARY)
    status = 0
    with tempfile.TemporaryDirectory() as folder:
        path = args.gguf or Path(folder, "synthetic.gguf")
        if not path.exists():
            write_model(path, replace(config, layers=args.layers or config.layers), vocabulary)
        # Closed before llama-bench starts, which then has all the memory.
        with vg.Device(repeatable=True) as device:
            model = load_model(path, device)
            results: dict[str, Any] = {
                "format_version": FORMAT_VERSION,
                "device": device.caps.name,
                "config": asdict(model.config),
                "file_bytes": path.stat().st_size,
                "vkgemm": {"version": vg.__version__, **measure(model)},
                "llama_bench": None,
            }
        if args.llama_bench:
            try:
                results["llama_bench"] = run_llama_bench(args.llama_bench, path)
            except (OSError, RuntimeError, ValueError) as error:  # our own figures are still worth keeping
                print(error, file=sys.stderr)
                status = 1
    print(report(results))
    if args.out:
        args.out.write_text(json.dumps(results, indent=1) + "\n")
    return status


if __name__ == "__main__":
    sys.exit(main())
