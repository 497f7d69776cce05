"""The stored form of benchmark results. docs/cli.md describes it.

Adding a field keeps the version: readers ignore fields they do not know, and a new field has a default.
"""

from __future__ import annotations

import json
import os
import sys
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from vkgemm import Device
from vkgemm._core.dtypes import FLOAT8_TYPES
from vkgemm._core.modules import shader_hash
from vkgemm._core.version import __version__
from vkgemm._weights.gguf.messages import quote

FORMAT_VERSION = 1
_STATUSES = ("ok", "wrong", "skipped")
# By the text of a field's annotation: the types that JSON may give it, and their name for a person.
_JSON_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "str": ((str,), "a string"),
    "int": ((int,), "a whole number"),
    "float": ((int, float), "a number"),
    "dict[str, Any]": ((dict,), "an object"),
    "dict[str, float]": ((dict,), "an object"),
    "Ceilings": ((dict,), "an object"),
    "list[Agreement]": ((list,), "a list"),
    "list[Row]": ((list,), "a list"),
    "list[int]": ((list,), "a list"),
    "list[float]": ((list,), "a list"),
}


@dataclass(frozen=True)
class Row:
    """One case. The first six fields say what was asked for, and identify it among the rows of a file."""

    engine: str
    op: str
    format: str
    shape: str
    m: int
    requested_path: str
    status: str
    reason: str | None = None
    path: str | None = None
    kernel: str | None = None
    time_us: float | None = None
    tflops: float | None = None
    gb_per_s: float | None = None
    error: float | None = None
    copies: int | None = None
    flops: int | None = None
    weight_bytes: int | None = None
    floor_us: float | None = None
    suite: str | None = None

    @property
    def case(self) -> tuple[str, str, str, str, int, str]:
        return self.engine, self.op, self.format, self.shape, self.m, self.requested_path


@dataclass(frozen=True)
class Agreement:
    """How far one of vkgemm's results is from another library's: the worst row's relative L2 error."""

    case: str
    path: str
    status: str
    limit: float
    error: float | None = None
    reason: str | None = None


@dataclass(frozen=True)
class Ceilings:
    """The most that a device was seen to do. It read each of `read_bytes` in the matching `read_us`."""

    read_bytes: list[int]
    read_us: list[float]
    float32_tflops: float
    matrix_tflops: float | None = None

    def time_to_read(self, size: int) -> float:
        """Interpolated between the measured sizes, and at the rate of the largest beyond them."""
        sizes, times = self.read_bytes, self.read_us
        above = bisect_left(sizes, size)
        if above == 0:
            return times[0]
        if above == len(sizes):
            return times[-1] * size / sizes[-1]
        share = (size - sizes[above - 1]) / (sizes[above] - sizes[above - 1])
        return times[above - 1] + share * (times[above] - times[above - 1])

    def with_floor(self, row: Row) -> Row:
        """The floor is the longer of reading the weights and doing the arithmetic. Activations may stay in a cache."""
        if row.engine != "vkgemm" or row.flops is None or row.weight_bytes is None:
            return row
        # Products of float32 weights keep float32 accuracy, which rules out float16 matrices.
        needs_float32 = row.format == "F32" and row.op in ("linear", "matmul")
        tflops = self.float32_tflops if needs_float32 else max(self.matrix_tflops or 0, self.float32_tflops)
        if row.op == "scaled_mm" and row.format not in FLOAT8_TYPES:
            tflops *= 2  # not measured: integer matrices usually run at twice the float16 rate
        return replace(row, floor_us=round(max(self.time_to_read(row.weight_bytes), row.flops / tflops / 1e6), 3))


@dataclass(frozen=True)
class Results:
    vkgemm_version: str
    shader_hash: str
    date: str
    device: dict[str, Any]
    rows: list[Row]
    ceilings: Ceilings | None = None
    host: dict[str, float] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)
    agreement: list[Agreement] = field(default_factory=list)

    @classmethod
    def measured_now(cls, device: Device, rows: Iterable[Row], ceilings: Ceilings | None = None) -> Results:
        date = datetime.now(timezone.utc).isoformat(timespec="seconds")
        floored = [ceilings.with_floor(row) if ceilings else row for row in rows]
        return cls(__version__, shader_hash(), date, device.caps.to_json(), floored, ceilings)

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}


def read_results(path: str | os.PathLike[str]) -> Results:
    """Read what `vkgemm bench --json` wrote. `ValueError` names the file and its first fault."""
    try:
        # From bytes, json detects the UTF-16 that PowerShell's `>` writes.
        return _with_present_names(_parse_results(json.loads(Path(path).read_bytes())))
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"read_results: {os.fspath(path)!r}: this is not JSON ({error})") from None
    except ValueError as error:
        raise ValueError(f"read_results: {os.fspath(path)!r}: {error}") from None


def _with_present_names(results: Results) -> Results:
    renamed = {"portable": "no-lane-order"}
    rows = [replace(row, requested_path=renamed.get(row.requested_path, row.requested_path)) for row in results.rows]
    agreement = [replace(each, path=renamed.get(each.path, each.path)) for each in results.agreement]
    return replace(results, rows=rows, agreement=agreement)


def _parse_results(document: object) -> Results:
    version = document.get("format_version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError("this is not the output of `vkgemm bench --json`: it has no valid format_version")
    if version > FORMAT_VERSION:
        raise ValueError(f"its format version is {version}, and this vkgemm reads {FORMAT_VERSION}; upgrade vkgemm")
    values = _checked_fields(Results, document, "the file")
    values["rows"] = [_parse_row(row, f"rows[{index}]") for index, row in enumerate(values["rows"])]
    values["agreement"] = [
        Agreement(**_checked_fields(Agreement, record, f"agreement[{index}]"))
        for index, record in enumerate(values.get("agreement", ()))
    ]
    if "ceilings" in values:
        values["ceilings"] = _parse_ceilings(values["ceilings"])
    for name, figure in values.get("host", {}).items():
        _check_value(figure, "float", f"{quote(name)} in host")
    return Results(**values)


def _parse_ceilings(record: object) -> Ceilings:
    ceilings = Ceilings(**_checked_fields(Ceilings, record, "ceilings"))
    if not ceilings.read_bytes or len(ceilings.read_bytes) != len(ceilings.read_us):
        raise ValueError("read_bytes and read_us in ceilings must be equally long, and not empty")
    for size, time_us in zip(ceilings.read_bytes, ceilings.read_us, strict=True):
        _check_value(size, "int", "each of read_bytes in ceilings")
        _check_value(time_us, "float", "each of read_us in ceilings")
    return ceilings


def _parse_row(record: object, where: str) -> Row:
    row = Row(**_checked_fields(Row, record, where))
    if row.status not in _STATUSES:
        raise ValueError(f"status in {where} must be one of {', '.join(_STATUSES)}, not {quote(row.status)}")
    if row.status != "skipped" and row.time_us is None:
        raise ValueError(f"{where} was not skipped, but has no time_us")
    return row


def _checked_fields(kind: type[Row | Results | Ceilings | Agreement], record: object, where: str) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise ValueError(f"{where} must be an object, not {quote(record)}")
    values = {}
    for member in fields(kind):
        value = record.get(member.name)
        if value is not None:
            _check_value(value, str(member.type).removesuffix(" | None"), f"{member.name} in {where}")
            values[member.name] = value
        elif member.default is MISSING and member.default_factory is MISSING:
            raise ValueError(f"{where} has no {member.name}")
    return values


def _check_value(value: object, annotation: str, what: str) -> None:
    types, description = _JSON_TYPES[annotation]
    if type(value) not in types:
        raise ValueError(f"{what} must be {description}, not {quote(value)}")
    # JSON's whole numbers have no limit, and one past the largest float would overflow in arithmetic.
    if isinstance(value, int | float) and not 0 <= value <= sys.float_info.max:
        raise ValueError(f"{what} must be finite and not negative, not {quote(value)}")
