"""Find the fastest kernels for a model's layers, and save them for later runs."""

from __future__ import annotations

import argparse
import math
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

import vkgemm as vg
from vkgemm._cache import store
from vkgemm._cli import arguments
from vkgemm._cli.output import print_json, print_line, print_message, progress_bar
from vkgemm._tuning.layers import Layer, common_layers, model_layers
from vkgemm._tuning.search import Search

_GPU_LADDER = (1, 2, 4, 8, 16, 32, 64, 128, 512, 2048)
_CPU_LADDER = (1, 16)
_SHORTEST_SHARE_S = 1.5  # a small budget tunes the first cases, rather than starting all and finishing none
_LARGEST_RESULT_BYTES = 256 << 20  # each check reads the result back
_OUT_OF_TIME = "out of time"


@dataclass(frozen=True)
class _Row:
    tensor: str | None
    format: str
    shape: str
    m: int
    x_dtype: str
    status: str = "skipped"
    reason: str | None = None
    path: str | None = None
    kernel: str | None = None
    time_us: float | None = None
    default_us: float | None = None
    tried: int = 0
    candidates: int = 0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL.gguf", help="default: some common layers")
    parser.add_argument("--budget", type=_seconds, default=120.0, metavar="SECONDS", help="in all (default: 120)")
    parser.add_argument("-m", type=arguments.sizes, metavar="LIST", help="rows of activations, such as 1,16,512")


def run(options: argparse.Namespace, device: vg.Device) -> int:
    deadline = time.monotonic() + options.budget
    on_cpu = device.caps.kind == "cpu"
    layers, left_out = (common_layers(on_cpu), {}) if options.model is None else _read_model(options.model)
    cases = [(layer, m) for m in options.m or (_CPU_LADDER if on_cpu else _GPU_LADDER) for layer in layers]
    if not options.json:
        print_line(f"Tuning linear on {device.caps.name}, {device.caps.driver}, into {store.file_path()}")
        for reason, names in left_out.items():
            print_line(f"Left out {names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)}: {reason}")
        print_line(_columns("format", "NxK", "m", f"{'default us':>10} {'tuned us':>9} {'tried':>7}  kernel (tensor)"))
    rows: list[_Row] = []
    try:
        for row in _tune_cases(device, cases, deadline):
            rows.append(row)
            if not options.json:
                print_line(_table_line(row))
    finally:  # after Ctrl-C too
        if options.json:
            about = {"vkgemm_version": vg.__version__, "device": device.caps.name, "driver": device.caps.driver}
            print_json(about | {"file": str(store.file_path()), "left_out": left_out, "rows": list(map(asdict, rows))})
    failed, late = sum(row.status == "failed" for row in rows), sum(row.reason == _OUT_OF_TIME for row in rows)
    if late:
        print_message("warning", f"{late} of {len(rows)} cases ran out of time, and saved nothing; raise --budget")
    elif all(row.status == "skipped" for row in rows):
        print_message("warning", "every case was skipped, so nothing was saved")
    if failed:
        print_message("error", f"{failed} of {len(rows)} cases failed, and their choices are unchanged")
    return 1 if failed else 0


def _tune_cases(device: vg.Device, cases: list[tuple[Layer, int]], deadline: float) -> Iterator[_Row]:
    warned: set[str] = set()
    with progress_bar("tune", len(cases)) as advance:
        for done, (layer, m) in enumerate(cases):
            now = time.monotonic()
            share_s = max((deadline - now) / (len(cases) - done), _SHORTEST_SHARE_S)
            row, warnings = _tune_case(device, layer, m, min(now + share_s, deadline))
            advance()
            for message in warnings:
                if message not in warned:
                    warned.add(message)
                    print_message("warning", message)
            yield row


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return seconds


def _read_model(path: str) -> tuple[list[Layer], dict[str, list[str]]]:
    try:
        layers, left_out = model_layers(vg.load_gguf(path))
    except (OSError, ValueError) as error:
        raise argparse.ArgumentError(None, str(error)) from None
    if not layers:
        raise argparse.ArgumentError(None, f"{path} has no weight matrix in a format that the kernels read")
    return layers, left_out


def _tune_case(device: vg.Device, layer: Layer, m: int, deadline: float) -> tuple[_Row, list[str]]:
    n, k = layer.weights.shape
    row = _Row(layer.name, layer.format, f"{n}x{k}", m, layer.x_dtype)
    if 4 * m * n > _LARGEST_RESULT_BYTES:
        return replace(row, reason=f"the result is over {_LARGEST_RESULT_BYTES >> 20} MiB"), []
    if time.monotonic() >= deadline:
        return replace(row, reason=_OUT_OF_TIME), []
    try:
        outcome = Search(vg.linear, (vg.empty((m, k), layer.x_dtype, device=device), layer.weights), {}).run(deadline)
    except (vg.UnsupportedError, vg.OutOfMemoryError) as refusal:
        return replace(row, reason=str(refusal)), []
    row = replace(row, tried=outcome.tried, candidates=outcome.candidates)
    if outcome.time_us is None:
        row = replace(row, status="failed" if outcome.failure else "skipped", reason=outcome.failure or _OUT_OF_TIME)
    else:
        row = replace(row, status="tuned", path=outcome.plan.path, kernel=outcome.plan.kernel.removesuffix(", tuned"))
    return replace(row, time_us=outcome.time_us, default_us=outcome.default_us), outcome.warnings


def _table_line(row: _Row) -> str:
    result = f"{row.status}: {row.reason}"
    if row.status == "tuned":
        default = "-" if row.default_us is None else f"{row.default_us:.1f}"
        result = f"{default:>10} {row.time_us:>9.1f} {f'{row.tried}/{row.candidates}':>7}  {row.kernel}"
    result += " for float16 rows" * (row.x_dtype == "float16")
    return _columns(row.format, row.shape, str(row.m), f"{result} ({row.tensor})" if row.tensor else result)


def _columns(format: str, shape: str, m: str, rest: str) -> str:
    return f"{format:<6} {shape:>12} {m:>5}  {rest}"
