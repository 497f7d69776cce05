"""Time an operation over formats, shapes and kernel paths, and check each result."""

from __future__ import annotations

import argparse
from contextlib import closing

from vkgemm import Device
from vkgemm._bench import AUTOMATIC, WORKLOADS, Results, Row, Sweep, run_benchmark
from vkgemm._bench.ceilings import prepare_ceilings
from vkgemm._bench.plot import draw, plot_file
from vkgemm._bench.scaled import ACTIVATION_TYPES
from vkgemm._cli import arguments
from vkgemm._cli.output import print_json, print_line, print_message, progress_bar
from vkgemm._plan.paths import PATHS
from vkgemm._weights.formats import DENSE_FORMATS, FORMATS

_FORMAT_NAMES = tuple(dict.fromkeys((*FORMATS, *DENSE_FORMATS, *ACTIVATION_TYPES)))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Lists are comma-separated. The defaults are a model's layer on a GPU, and a small one on a CPU."
    parser.add_argument("operation", nargs="?", choices=list(WORKLOADS), default="linear", help="default: linear")
    parser.add_argument(
        "--formats",
        type=arguments.names_from(_FORMAT_NAMES),
        metavar="LIST",
        help="formats of the weights, or of K and V, such as q4_k,int4_g128,f16 (scaled_mm: i8,e4m3), or all",
    )
    parser.add_argument("-m", type=arguments.sizes, metavar="LIST", help="rows, tokens or queries, such as 1,16,512")
    parser.add_argument(
        "--shapes",
        type=arguments.shapes,
        metavar="LIST",
        help="weights as NxK, such as 4096x14336; experts as ExTOPxNxK; attention as HQxHKVxLKxD",
    )
    parser.add_argument(
        "--paths",
        type=arguments.names_from((AUTOMATIC, *PATHS)),
        default=(AUTOMATIC,),
        metavar="LIST",
        help=f"{', '.join((AUTOMATIC, *PATHS))} or all (default: {AUTOMATIC})",
    )
    parser.add_argument(
        "--plot",
        type=plot_file,
        metavar="FILE",
        help="also measure the device's ceilings, and draw time against m as .svg, .png or .pdf (needs matplotlib)",
    )


def run(options: argparse.Namespace, device: Device) -> int:
    workload = WORKLOADS[options.operation]
    defaults = workload.cpu_defaults if device.caps.kind == "cpu" else workload.gpu_defaults
    sweep = Sweep(options.formats or defaults.formats, options.shapes or defaults.shapes, options.m or defaults.ms)
    axes = "x".join(axis.upper() for axis in workload.axes)
    if any(len(shape) != len(workload.axes) for shape in sweep.shapes):
        example = "x".join(map(str, workload.gpu_defaults.shapes[0]))
        raise argparse.ArgumentError(None, f"argument --shapes: {workload.name} takes {axes}, such as {example}")

    if not options.json:
        print_line(f"{workload.name} on {device.caps.name}, {device.caps.driver}")
        figures = _figure_columns("time us", "TFLOP/s", "GB/s", "error")
        print_line(f"{_case_columns('format', axes, 'm', 'path')}{figures}kernel")
    rows = []
    total = len(sweep.formats) * len(sweep.shapes) * len(sweep.ms) * len(options.paths)
    ceilings = None
    try:
        with (
            progress_bar(workload.name, total) as advance,
            closing(run_benchmark(device, workload, sweep, options.paths)) as measured,
        ):
            for row in measured:
                rows.append(row)
                advance()
                if not options.json:
                    print_line(_table_line(row))
        ceilings = prepare_ceilings(device)() if options.plot else None
    finally:  # after Ctrl-C too
        results = Results.measured_now(device, rows, ceilings)
        if options.json:
            print_json(results.to_json())

    wrong = sum(row.status == "wrong" for row in rows)
    if wrong:
        print_message("error", f"{wrong} of {total} results differ from the reference")
    if options.plot:
        try:
            draw(results.rows, f"{device.caps.name}, {device.caps.driver}", options.plot)
        except (OSError, ValueError) as error:
            print_message("error", f"no plot was written: {error}")
            return 1
    return 1 if wrong else 0


def _table_line(row: Row) -> str:
    chosen = row.requested_path == AUTOMATIC and row.path
    case = _case_columns(row.format, row.shape, str(row.m), f"{AUTOMATIC}:{row.path}" if chosen else row.requested_path)
    if row.status == "skipped":
        return f"{case}skipped: {row.reason}"
    figures = ((row.time_us, ".1f"), (row.tflops, "#.3g"), (row.gb_per_s, "#.4g"), (row.error, ".1e"))
    cells = ("-" if value is None else format(value, style).rstrip(".") for value, style in figures)
    verdict = f"  WRONG: {row.reason}" if row.status == "wrong" else ""
    return f"{case}{_figure_columns(*cells)}{row.kernel}{verdict}"


# The widths are fixed so that each row can be printed as soon as it is measured.
def _case_columns(format: str, shape: str, m: str, path: str) -> str:
    return f"{format:<13} {shape:>15} {m:>5}  {path:<13} "


def _figure_columns(time: str, tflops: str, gb_per_s: str, error: str) -> str:
    return f"{time:>9} {tflops:>9} {gb_per_s:>8} {error:>8}  "
