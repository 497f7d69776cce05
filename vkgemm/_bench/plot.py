"""Draws time against m. matplotlib is optional, so it is imported only here, and late."""

from __future__ import annotations

import argparse
import importlib
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from vkgemm._bench.results import Row

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SUFFIXES = (".svg", ".png", ".pdf")
_MOST_COLUMNS = 3
# Told apart with any colour vision. vkgemm's rows come first, and so take the first.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")


def plot_file(text: str) -> Path:
    """An argument type, so that whatever would stop the plot is reported before anything is measured."""
    path = Path(text)
    if path.suffix.lower() not in _SUFFIXES:
        raise argparse.ArgumentTypeError(f"{text!r} must end in one of {', '.join(_SUFFIXES)}")
    if os.path.isdir(path) or not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {text!r}: name a file in a folder that exists and is writable")
    try:
        importlib.import_module("matplotlib")
    except ImportError:
        raise argparse.ArgumentTypeError("plots need matplotlib: pip install matplotlib") from None
    return path


def draw(rows: Sequence[Row], title: str, path: Path) -> None:
    """A panel for each operation, format and shape of vkgemm's rows. Only right results are drawn."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    drawn = sorted((row for row in rows if row.status == "ok" and row.time_us), key=lambda row: row.engine != "vkgemm")
    panels = list(dict.fromkeys((row.op, row.format, row.shape) for row in drawn if row.engine == "vkgemm"))
    if not panels:
        raise ValueError("there is no result to plot")
    labels = dict.fromkeys(map(_label, drawn))
    colours = {label: _COLOURS[index % len(_COLOURS)] for index, label in enumerate(labels)}
    columns = min(len(panels), _MOST_COLUMNS)
    lines = math.ceil(len(panels) / columns)
    # Names come from drivers and files, so a dollar sign in one must not start a formula.
    with rc_context({"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none", "svg.hashsalt": "vkgemm"}):
        figure = Figure(figsize=(max(4.0 * columns, 6.0), 3.1 * lines + 0.7), layout="constrained")
        legend = {}
        for index, (op, format, shape) in enumerate(panels):
            axes = figure.add_subplot(lines, columns, index + 1)
            # cuBLAS has float16 weights only, and is the yardstick in every panel.
            shown = [row for row in drawn if row.format == format or row.engine == "cublas"]
            _draw_panel(axes, [row for row in shown if (row.op, row.shape) == (op, shape)], colours)
            axes.set_title(_plain(f"{format}, {op} {shape}"), fontsize="medium")
            legend.update({line.get_label(): line for line in axes.get_lines()})
        figure.suptitle(_plain(title))
        figure.legend(handles=list(legend.values()), loc="outside lower center", ncols=4, frameon=False)
        figure.savefig(path, dpi=100, metadata={"Date": None} if path.suffix.lower() == ".svg" else None)


def _draw_panel(axes: Axes, rows: Sequence[Row], colours: dict[str, str]) -> None:
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    times: defaultdict[str, dict[int, float]] = defaultdict(dict)
    for row in rows:
        times[_label(row)][row.m] = row.time_us or 0.0
    for label, points in times.items():
        axes.plot(*zip(*sorted(points.items()), strict=True), "o-", markersize=3, color=colours[label], label=label)
    floors = {row.m: row.floor_us for row in rows if row.engine == "vkgemm" and row.floor_us}
    if floors:
        axes.plot(*zip(*sorted(floors.items()), strict=True), "_--", color="grey", label="floor")
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_formatter(NullFormatter())
    axes.set(xlabel="m (rows of activations)", ylabel="microseconds")
    axes.grid(alpha=0.3)


def _label(row: Row) -> str:
    engine = "cuBLAS F16" if row.engine == "cublas" else row.engine
    return _plain(engine if row.requested_path == "auto" else f"{engine} {row.requested_path}")


def _plain(text: str) -> str:
    """An SVG file cannot hold control characters."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)
