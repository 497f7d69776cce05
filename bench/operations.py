"""Any product, general operations and the host's cost, beside PyTorch on CUDA: `python -m bench.operations`."""

import argparse
import importlib
import json
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

import vkgemm as vg
from bench.engines import cuda
from bench.operation_rows import BANDWIDTH_TARGET, ROWS, Row
from vkgemm._bench.pacing import Pacer
from vkgemm._bench.runner import copies_to_rotate
from vkgemm._engine.services import copy_buffer
from vkgemm._engine.timing import measure
from vkgemm._oracle import tolerances
from vkgemm._plan.layout import Shape
from vkgemm._weights.samples import random_weights

FORMAT_VERSION = 1
HOST_TARGETS_US = {"eager add": 9, "view": 2, "add and its read-back": 55}
BURSTS, BURST_CALLS = 15, 200
COPIED_BYTES = 1 << 28


@cache
def host_operand(format: str, shape: Shape, seed: int) -> Any:
    if format == "causal":
        return np.tri(*shape, dtype=bool)
    if format == "ids":
        return np.random.default_rng(0).permutation(shape[0])
    if format in ("shares", "decays"):
        shares = np.random.default_rng(seed).uniform(0.01, 1, shape).astype(np.float32)
        return np.log(shares) if format == "decays" else shares
    rows = random_weights(format, (min(shape[0], 509), *shape[1:]), seed, size=0.02 if format.startswith("Q") else 1)
    picked = np.arange(shape[0]) % len(rows)  # rows repeat, since drawing them all would take longer than the timing
    return vg.from_blocks(rows.blocks[picked], format, shape) if isinstance(rows, vg.Quantized) else rows[picked]


def shrunk(row: Row) -> Row:
    """Small enough for a CPU driver."""

    def size(length: int) -> int:
        return min(length, 256 if is_quantized else 32) if row.can_shrink else length

    is_quantized = any(format.startswith("Q") for format, _ in row.operands)
    return row._replace(operands=tuple((format, tuple(map(size, shape))) for format, shape in row.operands))


class Subject:
    """A row's operands, in enough copies that none stays in the cache, and its result."""

    def __init__(self, row: Row, device: vg.Device) -> None:
        self.row, self._device, self._hosts = (
            row,
            device,
            [host_operand(*each, i) for i, each in enumerate(row.operands)],
        )
        self.read_bytes = sum(host.nbytes for host in self._hosts)
        count = 1 if device.caps.kind == "cpu" else copies_to_rotate(self.read_bytes, device.caps.max_memory)
        self.copies = [[vg.asarray(host, device=device) for host in self._hosts] for _ in range(count)]
        self.result: vg.Array = self.call(0)

    def call(self, index: int) -> Any:
        return self.row.ours(*self.copies[index % len(self.copies)])

    def time_us(self, warmup_s: float) -> float:
        return measure(self._device, self.call, warmup_s=warmup_s, min_repeats=len(self.copies))

    def on_cuda(self, torch: Any) -> dict[str, float]:
        """PyTorch's time, and how far the two results are apart. It gets quantized weights as float16."""
        dense = [
            vg.dequantize(w, np.float16).numpy() if w.format.startswith("Q") else w.numpy() for w in self.copies[0]
        ]
        copies = [[torch.from_numpy(each).cuda() for each in dense]]
        copies += [[tensor.clone() for tensor in copies[0]] for _ in self.copies[1:]]
        function = partial(self.row.peer, torch) if self.row.peer else self.row.ours
        # Called again, because the timing has changed any state among the operands.
        theirs, ours = function(*copies[0]).double(), torch.from_numpy(self.call(0).numpy()).cuda().double()
        sample = cuda.graph_sampler(lambda index: function(*copies[index]), len(copies))
        time_us = statistics.median([sample() for _ in range(10)][5:])
        return {"cuda_us": round(time_us, 2), "difference": float(f"{(ours - theirs).norm() / theirs.norm():.1e}")}


def copy_gb_per_s(device: vg.Device, pacer: Pacer) -> float:
    """Of bytes read and written, by the faster of our kernel and the driver's own copy."""
    size = COPIED_BYTES // (1024 if device.caps.kind == "cpu" else 1)
    rng = vg.random.default_rng(0, device=device)
    source, target = rng.random(size // 4), rng.random(size // 4)
    calls = (lambda _: target.copy_from(source), lambda _: copy_buffer(source, target))
    times = (pacer.time_us(partial(_measure, device, call)) for call in calls)
    return round(2 * size / min(times) / 1e3, 1)


def _measure(device: vg.Device, call: Callable[[int], object], warmup_s: float) -> float:
    return measure(device, call, warmup_s=warmup_s)


def host_costs(x: Any, read: Callable[[Any], object], synchronize: Callable[[], None]) -> Iterator[float]:
    """In the order of HOST_TARGETS_US. Submissions count, but the bursts are too short to fill the queue."""
    for call in (lambda: x + x, lambda: x[1:], lambda: read(x + x)):
        times = []
        for _ in range(BURSTS):
            start = time.perf_counter()
            for _ in range(BURST_CALLS):
                call()
            times.append((time.perf_counter() - start) / BURST_CALLS * 1e6)
            synchronize()
        yield round(statistics.median(times), 2)


def figures(device: vg.Device, rows: Sequence[Row], torch: Any) -> Iterator[dict[str, Any]]:
    pacer = Pacer(device.caps.kind != "cpu")
    with ThreadPoolExecutor() as compilers:
        subjects = list(compilers.map(partial(Subject, device=device), rows))
    copy_rate = copy_gb_per_s(device, pacer)
    times = [pacer.time_us(subject.time_us) for subject in subjects]
    for subject, time_us in zip(subjects, times, strict=True):
        floor_us = (subject.read_bytes + subject.result.nbytes) / copy_rate / 1e3
        found = {"name": subject.row.name, "us": round(time_us, 2)}
        found["target_us"] = subject.row.target_us or round(floor_us / BANDWIDTH_TARGET, 1)
        if not subject.row.target_us:
            found |= {"copy_gb_per_s": copy_rate, "share_of_copy": round(floor_us / time_us, 2)}
        yield found | (subject.on_cuda(torch) if torch else {})
    small = np.ones((16, 64), np.float32)
    ours = list(host_costs(vg.asarray(small, device=device), vg.Array.numpy, device.synchronize))
    theirs = torch and list(host_costs(torch.from_numpy(small).cuda(), torch.Tensor.cpu, torch.cuda.synchronize))
    for i, (name, target_us) in enumerate(HOST_TARGETS_US.items()):
        yield {"name": f"host: {name}", "us": ours[i], "target_us": target_us} | (
            {"cuda_us": theirs[i]} if torch else {}
        )


def is_wrong(found: dict[str, Any]) -> bool:
    return not found.get("difference", 0) <= tolerances.PEER


def line_of(found: dict[str, Any]) -> str:
    verdict = "WRONG" if is_wrong(found) else "met" if found["us"] <= found["target_us"] else "MISSED"
    share = f"{found['share_of_copy']:.0%} of a copy" if "share_of_copy" in found else ""
    return (
        f"{found['name']:<38}{found.get('cuda_us', ''):>9}{found['us']:>9}{found['target_us']:>9}  {verdict:<7}{share}"
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.operations", description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="the rows whose names match")
    parser.add_argument("--no-torch", action="store_true")
    parser.add_argument("--out", type=Path, metavar="FILE.json")
    options, torch = parser.parse_args(argv), None
    with vg.Device(repeatable=True) as device:
        if device.caps.vendor == "NVIDIA" and not options.no_torch:
            torch = importlib.import_module("torch")
        rows = [shrunk(row) if device.caps.kind == "cpu" else row for row in ROWS if re.search(options.only, row.name)]
        print(f"{'Microseconds':<38}{'CUDA':>9}{'vkgemm':>9}{'target':>9}")
        results = []
        for found in figures(device, rows, torch):
            print(line_of(found), flush=True)
            results.append(found)
        header = {"format_version": FORMAT_VERSION, "device": device.caps.name, "driver": device.caps.driver}
    if options.out:
        document = header | {"torch": torch and torch.__version__, "rows": results}
        options.out.write_text(json.dumps(document, indent=1) + "\n")
    return int(any(map(is_wrong, results)))


if __name__ == "__main__":
    sys.exit(main())
