"""Print a run's results as Markdown tables, and draw them."""

from __future__ import annotations

import argparse
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean

from bench.scores import Score, Times, case_name, score
from bench.suites import TORCH_BACKENDS
from bench.targets import TARGETS
from vkgemm._bench import AUTOMATIC, Results, Row, read_results
from vkgemm._bench.plot import draw, plot_file
from vkgemm._cli.output import print_message, printable

_PLOTTED_SUITES = ("ladder", "steps")
_MOST_COLUMNS = 10  # of m; a longer series is folded


def markdown(results: Results) -> str:
    times = Times(results)
    sections = [_run(results), _ceilings(results)]
    for suite in dict.fromkeys(row.suite for row in results.rows):
        rows = times.ours((suite,))
        sections.append(_attention(rows, times) if suite == "attention" else _suite(suite or "results", rows, times))
    sections += [_agreement(results), _host(results), _targets(results), _problems(results)]
    return "\n\n".join(block for section in sections for block in section)


def _run(results: Results) -> Iterator[str]:
    yield f"# {_text(_title(results))}"
    facts = {"date": results.date, "vkgemm": f"{results.vkgemm_version}, shaders {results.shader_hash}"} | results.notes
    yield "\n".join(f"- {_text(name)}: {_text(fact)}" for name, fact in facts.items())


def _ceilings(results: Results) -> Iterator[str]:
    if ceilings := results.ceilings:
        yield "## Ceilings"
        sizes = [f"{size / 2**20:.3g}" for size in ceilings.read_bytes]
        yield _table(["MiB read", *sizes], [["µs", *map(_figure, ceilings.read_us)]])
        rates = _figure(ceilings.matrix_tflops), _figure(ceilings.float32_tflops)
        yield _table(["", "float16 matrices", "float32"], [["TFLOP/s", *rates]])


def _suite(name: str, rows: Sequence[Row], times: Times) -> Iterator[str]:
    series: defaultdict[str, dict[int, Row]] = defaultdict(dict)
    for row in rows:
        path = "" if row.requested_path == AUTOMATIC else f" {row.requested_path}"
        series[f"{case_name(row)}{path}"][row.m] = row
    lines: dict[str, Callable[[Row], float | None]] = {
        "vkgemm, µs": times.of,
        "ggml, µs": times.ggml,
        "speed-up": times.speed_up,
        "cuBLAS F16, µs": times.cublas if name in ("ladder", "layers") else lambda _: None,
        "PyTorch int4, µs": times.torch,
        "speed-up over PyTorch": times.speed_up_over_torch,
        "floor, µs": lambda row: row.floor_us,
        "time over the read ceiling": times.over_read if name == "scaled" else lambda _: None,
    }
    ms = sorted({row.m for row in rows})
    yield f"## {_text(name)}"
    for first in range(0, len(ms), _MOST_COLUMNS):
        columns = ms[first : first + _MOST_COLUMNS]
        with_mean = columns == ms
        body = []
        for case, by_m in series.items():
            for index, (label, figure_of) in enumerate(lines.items()):
                figures = [figure_of(by_m[m]) if m in by_m else None for m in columns]
                if index == 0 or any(figures):
                    mean = [geometric_mean(filter(None, figures)) if all(figures) else None] * with_mean
                    body.append(["" if index else case, label, *map(_figure, figures + mean)])
        yield _table(["", "m", *map(str, columns), *["geometric mean"] * with_mean], body)


def _attention(rows: Sequence[Row], times: Times) -> Iterator[str]:
    """A line for each case, because few of them share a shape."""
    body = []
    for row in rows:
        cuda = (times.torch(row, backend) if row.requested_path == AUTOMATIC else None for backend in TORCH_BACKENDS)
        figures = times.of(row), times.ggml(row), times.speed_up(row), *cuda, row.floor_us
        body.append([case_name(row), str(row.m), row.requested_path, *map(_figure, figures), row.kernel or ""])
    yield "## attention"
    yield "A shape is query heads, KV heads, keys and head size, and m is the number of queries. Times are in µs."
    yield _table(["Case", "m", "Path", "vkgemm", "ggml", "speed-up", *TORCH_BACKENDS.values(), "floor", "Kernel"], body)


def _agreement(results: Results) -> Iterator[str]:
    if not results.agreement:
        return
    paths = list(dict.fromkeys(entry.path for entry in results.agreement))
    cells: defaultdict[tuple[str, float], dict[str, str]] = defaultdict(dict)
    for entry in results.agreement:
        error = "not finite" if entry.error is None else f"{entry.error:.2e}"
        cells[entry.case, entry.limit][entry.path] = {"ok": error, "wrong": f"WRONG: {error}"}.get(
            entry.status, "skipped"
        )
    statuses = [entry.status for entry in results.agreement]
    agreeing, differing, skipped = map(statuses.count, ("ok", "wrong", "skipped"))
    yield "## Agreement with PyTorch's attention"
    yield f"{agreeing} agree, {differing} differ and {skipped} were skipped. Each figure is the worst row's error."
    body = ([case, f"{limit:.1e}", *(line.get(path, "-") for path in paths)] for (case, limit), line in cells.items())
    yield _table(["Case", "Limit", *paths], body)


def _host(results: Results) -> Iterator[str]:
    if results.host:
        yield "## host"
        yield _table(["Figure", "Value"], ([name, _figure(figure)] for name, figure in results.host.items()))


def _targets(results: Results) -> Iterator[str]:
    scores = [score(target, results) for target in TARGETS]
    yield "## Targets"
    yield f"{sum(entry.verdict == 'met' for entry in scores)} of {len(scores)} are met. They were set for an H100."
    body = []
    for entry in scores:
        bound = f"{'at most' if entry.is_most else 'at least'} {entry.bound:g}"
        verdict = entry.verdict + f" ({entry.gaps} missing)" * bool(entry.gaps)
        body.append([entry.description, bound, _scored_figure(entry), entry.where, verdict])
    yield _table(["Target", "Bound", "Figure", "Worst case", "Verdict"], body)


def _scored_figure(entry: Score) -> str:
    """With more digits where rounding would hide a miss."""
    text, decimals = _figure(entry.figure), 0
    while entry.verdict == "missed" and not entry.is_missed_by(float(text)):
        decimals += 1
        text = f"{entry.figure:.{decimals}f}"
    return text


def _problems(results: Results) -> Iterator[str]:
    ms: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    for row in results.rows:
        if row.status != "ok":
            case = f"{row.engine} {case_name(row)} {row.requested_path}"
            ms[case, row.status, row.reason or ""].append(str(row.m))
    if ms:
        yield "## Cases with no right result"
        yield _table(["Case", "Status", "Reason", "m"], ([*key, ", ".join(values)] for key, values in ms.items()))


def _title(results: Results) -> str:
    return f"{results.device.get('name')}, {results.device.get('driver')}"


def _table(header: Sequence[str], body: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(map(_text, line))} |" for line in (header, ["---"] * len(header), *body))


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def _text(value: object) -> str:
    """Whatever a file says is shown as it is: not as markup, HTML or terminal codes."""
    return re.sub(r"[\\`*|<>\[\]&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(value))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__, allow_abbrev=False)
    parser.add_argument("file", type=Path, metavar="FILE.json")
    parser.add_argument("--plot", metavar="FILE", help=".svg, .png or .pdf (default: FILE.svg, beside the results)")
    parser.add_argument("--no-plot", action="store_true")
    options = parser.parse_args(argv)
    try:
        results = read_results(options.file)
        print(markdown(results), flush=True)
        if not options.no_plot:
            rows = [row for row in results.rows if row.suite in _PLOTTED_SUITES] or results.rows
            if rows:
                draw(rows, _title(results), plot_file(options.plot or str(options.file.with_suffix(".svg"))))
    except (OSError, ValueError, argparse.ArgumentTypeError) as error:
        print_message("error", error)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
