"""The stored form of benchmark results. docs/cli.md describes it.

Adding a field keeps the version: readers ignore fields they do not know, and a new field has a default.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable
from dataclasses import MISSING, asdict, dataclass, fields
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from vkgemm import Device
from vkgemm._gguf.messages import quote
from vkgemm._runtime.modules import shader_hash
from vkgemm._version import __version__

FORMAT_VERSION = 1
_STATUSES = ("ok", "wrong", "skipped")
# By the text of a field's annotation: the types that JSON may give it, and their name for a person.
_JSON_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "str": ((str,), "a string"),
    "int": ((int,), "a whole number"),
    "float": ((int, float), "a number"),
    "dict[str, Any]": ((dict,), "an object"),
    "list[Row]": ((list,), "a list"),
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


@dataclass(frozen=True)
class Results:
    vkgemm_version: str
    shader_hash: str
    date: str
    device: dict[str, Any]
    rows: list[Row]

    @classmethod
    def measured_now(cls, device: Device, rows: Iterable[Row]) -> Results:
        date = datetime.now(timezone.utc).isoformat(timespec="seconds")
        return cls(__version__, shader_hash(), date, device.caps.to_json(), list(rows))

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}


def read_results(path: str | os.PathLike[str]) -> Results:
    """Read what `vkgemm bench --json` wrote. `ValueError` names the file and its first fault."""
    try:
        # From bytes, json detects the UTF-16 that PowerShell's `>` writes.
        return _parse_results(json.loads(Path(path).read_bytes()))
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"read_results: {os.fspath(path)!r}: this is not JSON ({error})") from None
    except ValueError as error:
        raise ValueError(f"read_results: {os.fspath(path)!r}: {error}") from None


def _parse_results(document: object) -> Results:
    version = document.get("format_version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError("this is not the output of `vkgemm bench --json`: it has no valid format_version")
    if version > FORMAT_VERSION:
        raise ValueError(f"its format version is {version}, and this vkgemm reads {FORMAT_VERSION}; upgrade vkgemm")
    values = _checked_fields(Results, document, "the file")
    values["rows"] = [_parse_row(row, f"rows[{index}]") for index, row in enumerate(values["rows"])]
    return Results(**values)


def _parse_row(record: object, where: str) -> Row:
    row = Row(**_checked_fields(Row, record, where))
    if row.status not in _STATUSES:
        raise ValueError(f"status in {where} must be one of {', '.join(_STATUSES)}, not {quote(row.status)}")
    if row.status != "skipped" and row.time_us is None:
        raise ValueError(f"{where} was not skipped, but has no time_us")
    return row


def _checked_fields(kind: type[Row] | type[Results], record: object, where: str) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise ValueError(f"{where} must be an object, not {quote(record)}")
    values = {}
    for field in fields(kind):
        value = record.get(field.name)
        if value is None:
            if field.default is MISSING:
                raise ValueError(f"{where} has no {field.name}")
            continue
        types, description = _JSON_TYPES[str(field.type).removesuffix(" | None")]
        if type(value) not in types:
            raise ValueError(f"{field.name} in {where} must be {description}, not {quote(value)}")
        if isinstance(value, int | float) and not 0 <= value < math.inf:
            raise ValueError(f"{field.name} in {where} must be finite and not negative, not {quote(value)}")
        values[field.name] = value
    return values
