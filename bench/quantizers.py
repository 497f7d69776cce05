"""The time and error of vkgemm's own encoders: `python -m bench.quantizers`."""

from __future__ import annotations

import argparse
import time
from pathlib import Path

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._cli.arguments import names_from
from vkgemm._engine.services import pipeline_count
from vkgemm._ops.quantize import quantize_array
from vkgemm._weights.encoders import DEVICE_ENCODERS, ENCODERS

_GGML_ENCODINGS = Path(__file__).parent.parent / "tests" / "data" / "blocks.npz"
_SIDE = 4096
# The projections of one layer of Llama 3 8B.
_LAYER = [(4096, 4096)] * 2 + [(1024, 4096)] * 2 + [(14336, 4096)] * 2 + [(4096, 14336)]


def _relative_error(w: vg.Quantized, source: NDArray[np.float32]) -> float:
    return float(np.linalg.norm(vg.dequantize(w, np.float64) - source) / np.linalg.norm(source))


def _on_device(formats: list[str], layers: int) -> None:
    """A format's first layer pays for the pipelines that no earlier format needed."""
    device, rng = vg.default_device(), vg.random.default_rng(0)
    weights = {shape: (rng.standard_normal(shape) * 0.02).astype(ml_dtypes.bfloat16) for shape in set(_LAYER)}
    layer = [weights[shape] for shape in _LAYER]
    size = sum(w.size for w in layer)
    sample = layer[0][:64].numpy().astype(np.float32)

    def seconds(format: str, count: int) -> float:
        device.synchronize()
        start = time.perf_counter()
        for w in layer * count:
            quantize_array(w, format)
        device.synchronize()
        return time.perf_counter() - start

    print(f"{device.caps.name}, bfloat16 weights, {size / 1e6:.0f}M to a layer\n")
    print(
        f"| Format | First layer, s | New pipelines | {layers * size / 1e9:.1f}B weights, s | Dispatches a layer "
        "| GPU ms a layer | Error over the host's |\n|---|---|---|---|---|---|---|"
    )
    for format in formats:
        known = pipeline_count(device)
        first = seconds(format, 1)
        pipelines, whole = pipeline_count(device) - known, seconds(format, layers)
        with device.profile() as profile:
            seconds(format, 1)
        busy_ms = sum(event.duration_us for event in profile.events) / 1000
        error = np.linalg.norm(quantize_array(layer[0], format)[:64].numpy() - sample) / np.linalg.norm(sample)
        ratio = error / _relative_error(vg.quantize(sample, format), sample)
        print(
            f"| {format} | {first:.1f} | {pipelines} | {whole:.1f} | {len(profile.events):,} | {busy_ms:.0f} "
            f"| {ratio:.4f} |",
            flush=True,
        )


def _on_host(formats: list[str]) -> None:
    matrix = np.random.default_rng(0).standard_normal((_SIDE, _SIDE), np.float32) * np.float32(0.02)
    with np.load(_GGML_ENCODINGS) as archive:
        encodings = dict(archive)
    source = encodings["source"]
    print(f"| Format | Bits per weight | RMS error | ggml's | Ratio | CPU seconds, {_SIDE} × {_SIDE} |")
    print("|---|---|---|---|---|---|")
    for format in formats:
        w = vg.quantize(source, format)
        ours = _relative_error(w, source)
        theirs = _relative_error(vg.from_blocks(encodings[f"{format}.blocks"], format, source.shape), source)
        start = time.process_time()
        vg.quantize(matrix, format)
        seconds = time.process_time() - start
        bits = 8 * w.nbytes / source.size
        print(f"| {format} | {bits:g} | {ours:.2%} | {theirs:.2%} | {ours / theirs:.3f} | {seconds:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.quantizers", description=__doc__)
    parser.add_argument("--device", action="store_true", help="encode a model's layers on the default device")
    parser.add_argument("--formats", type=names_from(list(DEVICE_ENCODERS)), default=tuple(DEVICE_ENCODERS))
    parser.add_argument("--layers", type=int, default=37, help="with --device (default: 37, which is 8B weights)")
    options = parser.parse_args()
    if options.device:
        _on_device(list(options.formats), options.layers)
    else:
        _on_host([format for format in options.formats if format in ENCODERS])


if __name__ == "__main__":
    main()
