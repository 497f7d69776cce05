"""How long a model's calls wait for the compiler, with every cache cold: `python -m bench.stalls`."""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import vkgemm as vg
from bench.model import LLAMA_3_8B, LLAMA_3_VOCABULARY, SMALL, SMALL_VOCABULARY, write_model
from examples.llama import from_gguf
from examples.llama.model import Model

FORMAT_VERSION = 1
FIRST_TARGET_S, LATER_TARGET_S = 2.0, 0.1
LENGTHS = (20, 512, 1, 3, 7, 12, 33, 64, 100, 150, 250, 400, 900)
STEPS = 5
NO_DRIVER_CACHES = {"__GL_SHADER_DISK_CACHE": "0", "MESA_SHADER_CACHE_DISABLE": "true"}


def calls_of(model: Model, lengths: Sequence[int]) -> Iterator[tuple[str, Callable[[], None]]]:
    for length in lengths:
        model.reset()
        yield f"prompt of {length}", partial(model.prefill, range(length))
    for number in range(STEPS):
        yield f"step {number + 1}", model.step


def seconds_of(model: Model, lengths: Sequence[int]) -> dict[str, float]:
    """One call straight after another, each until its token is on the host."""
    found = {}
    for name, call in calls_of(model, lengths):
        start = time.perf_counter()
        call()
        model.token.numpy()
        found[name] = round(time.perf_counter() - start, 4)
    return found


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.stalls", description=__doc__)
    parser.add_argument("--gguf", type=Path, metavar="FILE", help="keep the model here; if it exists, use it as it is")
    parser.add_argument("--small", action="store_true", help="tiny shapes, for a try on a CPU driver")
    parser.add_argument("--out", type=Path, metavar="FILE.json")
    options = parser.parse_args(argv)
    lengths = LENGTHS[:1] + LENGTHS[2:3] if options.small else LENGTHS
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(NO_DRIVER_CACHES, VKGEMM_CACHE_DIR=folder)
        path = options.gguf or Path(folder, "synthetic.gguf")
        if not path.exists():
            write_model(path, *((SMALL, SMALL_VOCABULARY) if options.small else (LLAMA_3_8B, LLAMA_3_VOCABULARY)))
        with vg.Device() as device:
            start = time.perf_counter()
            model = Model(from_gguf.load(path), max(lengths) + STEPS, device)
            device.synchronize()
            load_s, cold = time.perf_counter() - start, seconds_of(model, lengths)
            while device.compiling:
                time.sleep(0.01)
            seconds_of(model, lengths)
            warm = seconds_of(model, lengths)
    first, *later = cold
    worst = max(cold[name] - warm[name] for name in later)
    print("\n".join(f"{name:<16}{cold[name]:8.3f} s cold{warm[name]:8.3f} s warm" for name in cold))
    print(f"loading took {load_s:.1f} s, and the first prompt {cold[first]:.2f} s; target {FIRST_TARGET_S} s")
    print(f"later calls took at most {worst:.3f} s more than when warm; target {LATER_TARGET_S} s")
    if options.out:
        header = {"format_version": FORMAT_VERSION, "device": device.caps.name, "load_s": round(load_s, 2)}
        options.out.write_text(json.dumps(header | {"cold_s": cold, "warm_s": warm}, indent=1) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
