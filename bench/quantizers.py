"""The time and error of vkgemm's own encoders: `python -m bench.quantizers`."""

from __future__ import annotations

import argparse
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._weights.encoders import ENCODERS

_GGML_ENCODINGS = Path(__file__).parent.parent / "tests" / "data" / "blocks.npz"
_SIDE = 4096


def _relative_error(w: vg.Quantized, source: NDArray[np.float32]) -> float:
    return float(np.linalg.norm(vg.dequantize(w, np.float64) - source) / np.linalg.norm(source))


def main() -> None:
    argparse.ArgumentParser(prog="python -m bench.quantizers", description=__doc__).parse_args()
    matrix = np.random.default_rng(0).standard_normal((_SIDE, _SIDE), np.float32) * np.float32(0.02)
    with np.load(_GGML_ENCODINGS) as archive:
        encodings = dict(archive)
    source = encodings["source"]
    print(f"| Format | Bits per weight | RMS error | ggml's | Ratio | CPU seconds, {_SIDE} × {_SIDE} |")
    print("|---|---|---|---|---|---|")
    for format in ENCODERS:
        w = vg.quantize(source, format)
        ours = _relative_error(w, source)
        theirs = _relative_error(vg.from_blocks(encodings[f"{format}.blocks"], format, source.shape), source)
        start = time.process_time()
        vg.quantize(matrix, format)
        seconds = time.process_time() - start
        bits = 8 * w.nbytes / source.size
        print(f"| {format} | {bits:g} | {ours:.2%} | {theirs:.2%} | {ours / theirs:.3f} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
