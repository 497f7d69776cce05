"""Times convolutions and image models with random weights, beside CUDA and ggml: `python -m bench.images`."""

import argparse
import gc
import json
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

import vkgemm as vg
import vkgemm.torch
from bench.engines.ggml import Ggml
from bench.image_models import ARCHITECTURES
from bench.torch_models import seconds_of, warm_up
from vkgemm._bench import AUTOMATIC
from vkgemm.torch._quantization.quantize import encode_matrices

FORMAT_VERSION = 1
Call = Callable[[], object]
Result = dict[str, str | float]


class Convolution(NamedTuple):
    batch: int
    channels: int
    size: int
    taps: int = 3
    is_depthwise: bool = False

    @property
    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        weights = (self.channels, 1 if self.is_depthwise else self.channels, self.taps, self.taps)
        return (self.batch, self.channels, self.size, self.size), weights

    def call_on(self, device: str) -> Call:
        x, w = (torch.randn(shape, dtype=torch.float16, device=device) for shape in self.shapes)
        return partial(functional.conv2d, x, w * 0.02, padding=self.taps // 2, groups=x.shape[1] // w.shape[1])

    def ms_on(self, ggml: Ggml) -> float:
        """It takes and gives float32."""
        rng, margin = np.random.default_rng(0), self.taps // 2
        (x,), (w,) = (
            ggml.copies(format, shape, (rng.standard_normal(shape, np.float32) * 0.02).astype(dtype), 1)
            for shape, format, dtype in zip(self.shapes, ("F32", "F16"), (np.float32, np.float16), strict=True)
        )
        buffer, _ = ggml.floats((self.batch * self.channels, self.size**2))
        name = "conv_2d_dw_direct" if self.is_depthwise else "conv_2d_direct"
        run = ggml.long_graph(
            lambda context, _: ggml.place(ggml.make(name, context, w, x, 1, 1, margin, margin, 1, 1), buffer), 1
        )
        return statistics.median([run() for _ in range(40)][20:]) / 1e3


class Work(NamedTuple):
    """The targets are for an H100."""

    subject: Convolution | str  # or the name of an architecture
    most_ms: float | None
    most_gb: float | None = None
    is_compiled: bool = False
    format: str | None = None  # of a transformer's blocks, whose target is 1.1 times the dense one's time

    def call_on(self, device: str) -> Call:
        if isinstance(self.subject, Convolution):
            return self.subject.call_on(device)
        architecture = ARCHITECTURES[self.subject]
        model = architecture.built(device)
        for blocks in model.children():
            if self.format and isinstance(blocks, torch.nn.ModuleList):
                encode_matrices(blocks, self.format)
        if self.is_compiled:
            model.compile(backend="vkgemm")
        return architecture.call_of(model, device)

    def devices(self) -> list[str]:
        return ["vk", *["cuda"] * (torch.cuda.is_available() and not (self.is_compiled or self.format))]


WORKS = {
    "conv-320": Work(Convolution(2, 320, 128), 0.4),
    "conv-1280": Work(Convolution(2, 1280, 32), 0.35),
    "conv-128": Work(Convolution(1, 128, 1024), 1.4),
    "depthwise": Work(Convolution(64, 192, 28, 7, is_depthwise=True), 0.2),
    "resnet": Work("resnet", 14),
    "vae": Work("vae", 150, 2.6),
    "sdxl": Work("sdxl", 130),
    "sdxl-compiled": Work("sdxl", 90, is_compiled=True),
    "flux": Work("flux", 70),
    "flux-q4_k": Work("flux", None, format="Q4_K"),
    "video_vae": Work("video_vae", 300, 4.4),
}


def measure(call: Call, device: str) -> tuple[float, float]:
    """The least milliseconds of five calls, each waited for, and the most GB taken beside weights and inputs."""
    module = getattr(torch, device)
    warm_up(call, module)
    gc.collect()
    held = module.memory_allocated()
    module.reset_peak_memory_stats()
    seconds = [seconds_of(call, module) for _ in range(5)]
    seconds += [seconds_of(call, module) for _ in range(min(int(0.2 / min(seconds)), 100))]
    return min(seconds[-5:]) * 1e3, (module.max_memory_allocated() - held) / 1e9


def results_of(names: Sequence[str], ggml: Ggml | None) -> Iterator[Result]:
    for name in names:
        work, result = WORKS[name], Result(name=name)
        for device in work.devices():
            result[f"{device}_ms"], result[f"{device}_gb"] = measure(work.call_on(device), device)
        if ggml and isinstance(work.subject, Convolution):
            result["ggml_ms"] = work.subject.ms_on(ggml)
        yield result


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.images", description=__doc__)
    parser.add_argument("--only", choices=WORKS, action="append", help="may be repeated")
    parser.add_argument("--ggml", metavar="FOLDER", help="the folder of ggml's shared libraries")
    parser.add_argument("--out", type=Path, metavar="FILE.json")
    options = parser.parse_args(argv)
    caps, rows = vg.default_device().caps, []
    with torch.no_grad():
        for row in results_of(options.only or list(WORKS), options.ggml and Ggml(caps, options.ggml, AUTOMATIC)):
            work = WORKS[str(row["name"])]
            figures = {**row, "most_ms": work.most_ms, "most_gb": work.most_gb}.items()
            print(
                f"{row['name']:<15}",
                *(f"{key} {each:.3g} " for key, each in figures if isinstance(each, float | int)),
                flush=True,
            )
            rows.append(row)
    if options.out:
        header = {"format_version": FORMAT_VERSION, "device": caps.name, "torch": str(torch.__version__)}
        options.out.write_text(json.dumps(header | {"rows": rows}, indent=1) + "\n")
    if on_cpu := vkgemm.torch.fallbacks():
        print(f"these ran on the CPU: {', '.join(on_cpu)}", file=sys.stderr)
    return int(bool(on_cpu))


if __name__ == "__main__":
    sys.exit(main())
