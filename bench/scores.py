"""Works out the figure for each target from a run's rows."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from statistics import geometric_mean
from typing import NamedTuple

from bench.suites import GGML_LACKS, GGML_PATHS, LADDER_SHAPE
from bench.targets import Fall, Host, OverRead, SpeedUp, Target, Time
from vkgemm._bench import AUTOMATIC, Results, Row
from vkgemm._bench.runner import shape_name

_FAMILIES = {"moe_linear": "Experts", "scaled_mm": "scaled_mm"}  # linear needs no name, and the rest are attention


class Score(NamedTuple):
    description: str
    bound: float
    is_most: bool
    figure: float | None
    where: str = ""
    gaps: int = 0  # cases that should be behind the figure, and have no right result

    def is_missed_by(self, figure: float) -> bool:
        return figure > self.bound if self.is_most else figure < self.bound

    @property
    def verdict(self) -> str:
        if self.figure is None:
            return "not measured"
        if self.is_missed_by(self.figure):
            return "missed"
        return "incomplete" if self.gaps else "met"


class Times:
    """A run's right results. A wrong result has no time worth quoting."""

    def __init__(self, results: Results) -> None:
        self._times = {row.case: row.time_us for row in results.rows if row.status == "ok" and row.time_us}
        self.formats_ggml_lacks = {row.format for row in results.rows if row.reason == GGML_LACKS}
        self._ceilings = results.ceilings
        self._ours = [row for row in results.rows if row.engine == "vkgemm"]

    def ours(self, suites: Sequence[str | None], format: str | None = None, path: str | None = None) -> list[Row]:
        rows = (row for row in self._ours if row.suite in suites)
        return [row for row in rows if format in (None, row.format) and path in (None, row.requested_path)]

    def of(self, row: Row) -> float | None:
        return self._times.get(row.case)

    def ggml(self, row: Row) -> float | None:
        return self._times.get(("ggml", row.op, row.format, row.shape, row.m, GGML_PATHS.get(row.requested_path, "")))

    def cublas(self, row: Row) -> float | None:
        return self._times.get(("cublas", row.op, "F16", row.shape, row.m, AUTOMATIC))

    def torch(self, row: Row, backend: str = AUTOMATIC) -> float | None:
        return self._times.get(("torch", row.op, row.format, row.shape, row.m, backend))

    def speed_up(self, row: Row) -> float | None:
        return _ratio(self.ggml(row), self.of(row))

    def speed_up_over_torch(self, row: Row) -> float | None:
        return _ratio(self.torch(row), self.of(row))

    def over_read(self, row: Row) -> float | None:
        """The time, as a multiple of the least in which the weights can be read."""
        if not self._ceilings or not row.weight_bytes:
            return None
        return _ratio(self.of(row), self._ceilings.time_to_read(row.weight_bytes))


def _ratio(time_us: float | None, other_us: float | None) -> float | None:
    return time_us / other_us if time_us and other_us else None


def score(target: Target, results: Results) -> Score:
    if isinstance(target, Host):
        return _host(target, results)
    times = Times(results)
    if isinstance(target, Time):
        return _time(target, times)
    if isinstance(target, OverRead):
        return _over_read(target, results, times)
    return _fall(target, times) if isinstance(target, Fall) else _speed_up(target, times)


def case_name(row: Row) -> str:
    return f"{row.format} {row.shape}{' causal' * (row.op == 'causal_attention')}"


def _time(target: Time, times: Times) -> Score:
    row = Row("vkgemm", target.op, target.format, shape_name(target.shape), target.m, target.path, "skipped")
    family = _FAMILIES.get(target.op, "Attention")
    subject = target.format if target.op == "linear" else f"{family}, {case_name(row)}"
    subject += f" on {target.path}" * (target.path != AUTOMATIC)
    return Score(f"{subject} at m = {target.m}, µs", target.most_us, True, times.of(row))


def _over_read(target: OverRead, results: Results, times: Times) -> Score:
    case = ("vkgemm", target.op, target.format, shape_name(LADDER_SHAPE), 1, AUTOMATIC)
    figure = next((times.over_read(row) for row in results.rows if row.case == case), None)
    return Score(f"{target.op}, {target.format} at m = 1, time over the read ceiling", target.most, True, figure)


def _subject(target: SpeedUp) -> str:
    formats = "F32 × F32 (ggml narrows to float16)" if target.format == "F32" else target.format or "any format"
    exception = f" but {target.but_format}" * bool(target.but_format)
    return (
        formats
        + exception
        + f" {target.path}" * bool(target.path)
        + f" at d = {target.head_size}" * bool(target.head_size)
    )


def _speed_up(target: SpeedUp, times: Times) -> Score:
    description = f"Speed-up over ggml, {target.statistic}: {_subject(target)} in {' and '.join(target.suites)}"
    left_out = {target.but_format, *times.formats_ggml_lacks}
    rows = [row for row in times.ours(target.suites, target.format, target.path) if row.format not in left_out]
    if target.head_size:
        rows = [row for row in rows if row.shape.endswith(f"x{target.head_size}")]
    ratios = {row: ratio for row in rows if (ratio := times.speed_up(row))}
    if not ratios:
        return Score(description, target.least, False, None)
    gaps = len(rows) - len(ratios) + sum(not times.ours((suite,)) for suite in target.suites)
    if target.statistic == "geometric mean":
        return Score(description, target.least, False, geometric_mean(ratios.values()), gaps=gaps)
    worst = min(ratios, key=ratios.__getitem__)
    return Score(description, target.least, False, ratios[worst], f"{case_name(worst)}, m = {worst.m}", gaps)


def _fall(target: Fall, times: Times) -> Score:
    description = f"Worst fall in {target.format}'s time as m grows, %"
    rows = times.ours(("ladder", "steps"), target.format)
    points = sorted((row.m, time_us) for row in rows if (time_us := times.of(row)))
    if len(points) < 2 or not times.ours(("steps",)):
        return Score(description, target.most_percent, True, None)
    fall, low, high = max((1 - late / early, low, high) for (low, early), (high, late) in combinations(points, 2))
    where = f"m = {low} to {high}" if fall > 0 else ""
    return Score(description, target.most_percent, True, max(100 * fall, 0), where, len(rows) - len(points))


def _host(target: Host, results: Results) -> Score:
    figures = {name: figure for name, figure in results.host.items() if name.startswith(target.figure)}
    if not figures:
        return Score(target.description, target.bound, target.is_most, None)
    worst = (max if target.is_most else min)(figures, key=figures.__getitem__)
    where, failed = worst.removeprefix(target.figure).strip(), "host: vkgemm" in results.notes
    return Score(target.description, target.bound, target.is_most, figures[worst], where, int(failed))
