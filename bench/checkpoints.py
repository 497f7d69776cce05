"""Times an 8B model with random Q4_K weights through `vkgemm.transformers.load`: `python -m bench.checkpoints`."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
import torch
import transformers

import vkgemm.torch
from bench import model as shapes
from bench.torch_models import seconds_of
from vkgemm.transformers import load

FORMAT_VERSION = 1
PARTS = ("first_word", "encoding")
VK = torch.get_device_module("vk")


class Row(NamedTuple):
    name: str
    figure: float
    unit: str
    target: float  # on an H100


class Workloads:
    def __init__(self, folder: Path, is_small: bool) -> None:
        self.folder, self.path = folder, folder / "model.gguf"
        sizes, words = (
            (shapes.SMALL, shapes.SMALL_VOCABULARY) if is_small else (shapes.LLAMA_3_8B, shapes.LLAMA_3_VOCABULARY)
        )
        if not self.path.exists():
            codec = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(words)}, "w0"))
            codec.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
            transformers.PreTrainedTokenizerFast(tokenizer_object=codec).save_pretrained(folder)
            shapes.write_model(self.path, sizes, words)

    def model(self, **options: Any) -> Any:
        return load(self.path, tokenizer=self.folder, **options)[0]

    def first_word(self) -> Iterator[Row]:
        command = [sys.executable, "-m", "vkgemm", "chat", str(self.path), "w5", "--tokenizer", str(self.folder)]
        for _ in range(2):  # the first warms the caches
            start = time.perf_counter()
            child = subprocess.Popen([*command, "--max-tokens", "4"], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
            assert child.stdout
            with child.stdout:
                child.stdout.read(1)
                seconds = time.perf_counter() - start
                child.stdout.read()
            _, child.returncode, usage = os.wait4(child.pid, 0)
            if child.returncode:
                raise RuntimeError("vkgemm chat failed")
        yield Row("First word", seconds, "s", 15)
        yield Row("Peak host memory past the file", (usage.ru_maxrss * 1024 - self.path.stat().st_size) / 1e9, "GB", 2)

    def encoding(self) -> Iterator[Row]:
        config = self.model().config
        del config.quantization_config
        with torch.device("vk"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        yield Row("quantize_ to Q4_K", seconds_of(lambda: vkgemm.torch.quantize_(model, "Q4_K"), VK), "s", 30)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.checkpoints", description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="may be repeated")
    parser.add_argument("--folder", type=Path, help="keeps the model there for another run")
    parser.add_argument("--small", action="store_true", help="tiny shapes, for a try on a CPU driver")
    parser.add_argument("--out", type=Path, metavar="FILE.json")
    options, rows = parser.parse_args(argv), []
    with tempfile.TemporaryDirectory() as scratch:
        workloads = Workloads(options.folder or Path(scratch), options.small)
        for part in options.only or PARTS:
            for row in getattr(workloads, part)():
                rows.append(row._asdict())
                print(f"{row.name:<32}{row.figure:10.1f} {row.unit:<10}target {row.target}", flush=True)
    if options.out:
        header = {"format_version": FORMAT_VERSION, "device": VK.get_device_name()}
        options.out.write_text(json.dumps(header | {"rows": rows}, indent=1) + "\n")
    return int(bool(vkgemm.torch.fallbacks()))


if __name__ == "__main__":
    sys.exit(main())
