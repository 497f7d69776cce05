"""Times LoRA on popular models' shapes, and generation with the adapter: `python -m bench.fine_tuning`."""

import argparse
import gc
import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import peft
import torch

import vkgemm.torch
from bench.synthetic_files import MODELS, write_file
from bench.torch_models import seconds_of
from bench.whole_models import LONG_PROMPT, NEW_TOKENS, VK, Figures, Workloads, median_seconds, rounded
from vkgemm.transformers import load

FORMAT_VERSION = 1
RANK, BATCH, TOKENS = 16, 4, 512
LAYERS: dict[str, str | list[str]] = {
    "q_v": ["q_proj", "v_proj"],
    "all_linear": "all-linear",
    "attention": ["q_proj", "k_proj", "v_proj", "o_proj", "in_proj_qkv", "in_proj_z", "out_proj"],
}
CASES = {"llama3-8b": ("q_v", "all_linear")} | dict.fromkeys(
    ("qwen3.5-9b", "qwen3-30b-a3b", "gpt-oss-20b"), ("attention",)
)
# On an H100.
TRAINING_TARGETS = {"q_v": 5600, "all_linear": 4500}
SHARE_OF_PROMPT, SHARE_OF_GENERATION = 0.25, 0.85
UPPER_BOUNDS = {"first_step_s": 15, "extra_gb": 2.5, "long_extra_gb": 6}


class Training:
    def __init__(self, path: Path, layers: str, dtype: torch.dtype = torch.bfloat16) -> None:
        gc.collect()  # the last model
        self._held = VK.memory_allocated() + path.stat().st_size
        config = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=LAYERS[layers], task_type="CAUSAL_LM")
        self.model = peft.get_peft_model(load(path, dtype=dtype, draft=None)[0], config).train()
        self.model.activation_checkpointing_enable()
        self._optimizer = torch.optim.AdamW(
            [each for each in self.model.parameters() if each.requires_grad], 1e-5, fused=True
        )

    def step(self, ids: torch.Tensor) -> None:
        self.model(ids, labels=ids, use_cache=False).loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()

    def first_step(self, *shape: int) -> Figures:
        return {"first_step_s": seconds_of(lambda: self.step(random_ids(*shape)), VK)}

    def steps(self, *shape: int, prefix: str = "") -> Figures:
        ids = random_ids(*shape)
        VK.reset_peak_memory_stats()
        rate = ids.numel() / median_seconds(lambda: self.step(ids))
        return {f"{prefix}training": rate, f"{prefix}extra_gb": (VK.max_memory_allocated() - self._held) / 1e9}


def random_ids(*shape: int) -> torch.Tensor:
    return torch.randint(512, shape, generator=torch.Generator().manual_seed(0)).to("vk")


def _measure(path: Path, layers: str, is_small: bool) -> Iterator[Figures]:
    tokens, long, new = (8, 32, 8) if is_small else (TOKENS, LONG_PROMPT, NEW_TOKENS)
    training = Training(path, layers)
    yield training.first_step(BATCH, tokens)
    yield training.steps(BATCH, tokens)
    yield training.steps(1, long, prefix="long_")
    training.model.save_pretrained(str(adapter := path.with_name(f"{path.stem}-{layers}")))
    del training
    if layers == "q_v":
        yield Training(path, layers, torch.float32).steps(BATCH, tokens, prefix="float32_")
    for prefix, folder in ("base_", None), ("adapted_", adapter):
        gc.collect()
        running = Workloads(path, long, new, adapter=folder)
        figures = running.generation() | running.prompt()
        yield {prefix + name: figures[name] for name in ("generation", "prompt")}
        del running


def _line(name: str, figures: Figures, layers: str) -> str:
    targets = {"training": TRAINING_TARGETS.get(layers) or SHARE_OF_PROMPT * figures["base_prompt"], **UPPER_BOUNDS}
    targets["adapted_generation"] = SHARE_OF_GENERATION * figures["base_generation"]
    figure, line = figures[name], f"  {name:<22}{figures[name]:>10,g}"
    if name not in targets:
        return line
    is_met = figure <= targets[name] if name in UPPER_BOUNDS else figure >= targets[name]
    return f"{line}   target {rounded(targets[name]):,g}: {'met' if is_met else 'MISSED'}"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.fine_tuning", description=__doc__)
    parser.add_argument("--only", choices=CASES, nargs="+", action="extend", metavar="MODEL", help=", ".join(CASES))
    parser.add_argument("--small", action="store_true", help="tiny shapes, for a try on a CPU driver")
    parser.add_argument("--out", type=Path, metavar="FILE.json", help="rewritten after each row")
    options, rows, on_cpu_before = parser.parse_args(argv), list[dict[str, object]](), vkgemm.torch.fallbacks()
    for model in options.only or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            write_file(
                path := Path(scratch, f"{model}.gguf"), MODELS[model].shrunk() if options.small else MODELS[model]
            )
            for layers in CASES[model]:
                figures = {
                    name: rounded(each) for part in _measure(path, layers, options.small) for name, each in part.items()
                }
                print(model, layers, *(f"\n{_line(name, figures, layers)}" for name in figures), flush=True)
                rows.append({"model": model, "layers": layers, **figures})
                if options.out:
                    results = {"format_version": FORMAT_VERSION, "device": VK.get_device_name(), "rows": rows}
                    options.out.write_text(json.dumps(results, indent=1) + "\n")
    return int(bool(vkgemm.torch.fallbacks() - on_cpu_before))


if __name__ == "__main__":
    sys.exit(main())
