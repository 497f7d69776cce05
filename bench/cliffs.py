"""Times each operator that a dozen models call, forward and backward, beside CUDA: `python -m bench.cliffs`."""

import argparse
import importlib
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import torch

import vkgemm as vg
from bench.image_models import ARCHITECTURES
from bench.recorded_calls import Call, Like, Recorded, Recorder
from bench.torch_models import seconds_of, warm_up

FORMAT_VERSION = 1
LEAST_SHARE, MOST_RATIO = 0.01, 3  # a cliff takes this much of its model's time, and over so many times CUDA's
REPEATS = 2
SLOWEST_CLOCK, MOST_WAITS = 1.1, 50
# The shapes of a and b, and the target on an H100 in microseconds.
PRODUCTS = {
    ((4096, 768), (768, 3072)): 60,
    ((4096, 3072), (3072, 768)): 60,
    ((4096, 4096), (4096, 4096)): 380,
    ((192, 197, 80), (192, 80, 197)): 55,
    ((192, 197, 197), (192, 197, 80)): 55,
}


class Timing(NamedTuple):
    model: str
    stage: str  # "inference", or the "forward" or "backward" pass of training
    call: str
    calls: int
    us: float


def calls_of(model: str) -> Iterator[tuple[bool, Recorded, int]]:
    """Each distinct call in inference and then in training, with whether it is training, and how often it is made."""
    if model == "products":
        for shapes in PRODUCTS:
            a, b = (torch.empty(shape, dtype=torch.float16, device="meta") for shape in shapes)
            yield False, Recorded(torch.matmul, (Like(a), Like(b.mT.contiguous().mT if b.ndim == 2 else b)), {}), 1
        return
    architecture = ARCHITECTURES[model]
    for trains in (False, True):
        torch.manual_seed(0)
        run = architecture.call_of(architecture.built("meta").train(trains).requires_grad_(trains), "meta")
        with torch.set_grad_enabled(trains), Recorder() as recorder:
            run()
        yield from ((trains, call, recorder.counts[text]) for text, call in recorder.calls.items())


class _VkTimer:
    """A mostly idle GPU drops to a fifth of its clock, unless CUDA uses it. So a known product is timed too."""

    def __init__(self, blocker: Call) -> None:
        self._blocker, self._fallbacks = blocker, importlib.import_module("vkgemm.torch").fallbacks
        for _ in range(3):  # the clock can take over a second to rise
            warm_up(blocker, torch.get_device_module("vk"))
        self._usual_us = self._us_of(blocker)

    def __call__(self, call: Call) -> float:
        """The time of its dispatches, or the host's if any step runs on the CPU."""
        for _ in range(MOST_WAITS):
            us = self._us_of(self._blocker)
            self._usual_us = min(self._usual_us, us)
            if us < SLOWEST_CLOCK * self._usual_us:
                break
            for _ in range(10):
                self._blocker()
        return self._us_of(call)

    def _us_of(self, call: Call) -> float:
        before = self._fallbacks()
        with vg.default_device().profile() as profile:
            seconds = seconds_of(call, torch.get_device_module("vk"))
        return sum(event.duration_us for event in profile.events) if self._fallbacks() == before else seconds * 1e6


def _us_on_cuda(blocker: Call, call: Call) -> float:
    """The GPU is kept busy while the call is queued, so that the host's time does not count."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    blocker()
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


def timings_on(device: str, models: Sequence[str]) -> list[Timing]:
    if device == "vk":  # the import would break CUDA's backward pass, so each device has a process
        importlib.import_module("vkgemm.torch")
    square = torch.rand(6144, 6144, device=device).half()
    blocker = partial(torch.mm, square, square)
    us_of: Callable[[Call], float] = _VkTimer(blocker) if device == "vk" else partial(_us_on_cuda, blocker)
    timings = []
    for model in models:
        for trains, recorded, count in calls_of(model):
            for stage, call in recorded.passes_on(device).items():
                us = min(us_of(call) for _ in range(1 + REPEATS))
                timings.append(Timing(model, stage if trains else "inference", str(recorded), count, us))
    return timings


def compared(ours: Sequence[Timing], theirs: Sequence[Timing]) -> list[dict[str, object]]:
    """For each model and stage, both totals, and the cliffs in order of the time that they lose."""
    peer, rows = {each[:3]: each.us for each in theirs}, list[dict[str, object]]()
    for model, stage in dict.fromkeys(each[:2] for each in ours):
        own = [(each, peer[each[:3]]) for each in ours if each[:2] == (model, stage)]
        total = sum(each.calls * each.us for each, _ in own)
        own.sort(key=lambda pair: pair[0].calls * (pair[1] - pair[0].us))
        listed = [
            {"call": each.call, "calls": each.calls, "us": round(each.us, 1), "cuda_us": round(cuda_us, 1)}
            for each, cuda_us in own
            if model == "products" or (each.calls * each.us >= LEAST_SHARE * total and each.us > MOST_RATIO * cuda_us)
        ]
        totals = {"ms": round(total / 1e3, 2), "cuda_ms": round(sum(each.calls * us for each, us in own) / 1e3, 2)}
        rows.append({"model": model, "stage": stage, **totals, "products" if model == "products" else "cliffs": listed})
    return rows


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.cliffs", description=__doc__)
    parser.add_argument("--only", choices=(*ARCHITECTURES, "products"), action="append", help="may be repeated")
    parser.add_argument("--out", type=Path, metavar="FILE.json")
    options = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("it needs a PyTorch with CUDA, and an NVIDIA GPU")
    timings = []
    for device in ("vk", "cuda"):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            timings.append(process.submit(timings_on, device, options.only or [*ARCHITECTURES, "products"]).result())
    rows = compared(*timings)
    report = json.dumps(
        {"format_version": FORMAT_VERSION, "device": torch.cuda.get_device_name(), "rows": rows}, indent=1
    )
    print(report)
    if options.out:
        options.out.write_text(report + "\n")
    return int(any(row.get("cliffs") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
