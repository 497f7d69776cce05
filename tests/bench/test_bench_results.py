"""Reading stored benchmark results."""

import json

import pytest

from vkgemm._bench import read_results
from vkgemm._bench.runner import NO_LANE_ORDER

ROW = {"engine": "e", "op": "linear", "format": "F16", "shape": "8x8", "m": 1, "requested_path": "auto"}
ROW |= {"status": "ok", "time_us": 2}
FILE = {"format_version": 1, "vkgemm_version": "0.1.0", "shader_hash": "0", "date": "", "device": {}, "rows": [ROW]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_read_results_ignores_new_fields(tmp_path, encoding):
    path = tmp_path / "results.json"
    path.write_text(json.dumps(FILE | {"new": 1, "rows": [ROW | {"new": 2}]}), encoding)
    assert [(row.time_us, row.kernel) for row in read_results(path).rows] == [(2, None)]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", "not JSON"),
        (b"GGUF\xff\xfe\xfd", "not JSON"),
        pytest.param(b"[" * 100_000, "not JSON", id="nested"),
        ([], "format_version"),
        (FILE | {"format_version": 2}, "upgrade vkgemm"),
        (FILE | {"device": None}, "has no device"),
        (FILE | {"rows": [3]}, r"rows\[0\] must be an object"),
        (FILE | {"rows": [ROW | {"m": True}]}, "m in .* whole number"),
        (FILE | {"rows": [ROW | {"time_us": float("nan")}]}, "finite"),
        (FILE | {"rows": [ROW | {"time_us": None}]}, "no time_us"),
        (FILE | {"rows": [ROW | {"status": "\x1b"}]}, r"not '\\x1b'"),
    ],
)
def test_read_results_names_the_fault(tmp_path, content, expected):
    path = tmp_path / "results.json"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    with pytest.raises(ValueError, match=rf"results\.json.*{expected}"):
        read_results(path)


def test_an_earlier_name_of_a_path_is_read_as_its_present_one(tmp_path):
    path = tmp_path / "results.json"
    path.write_text(json.dumps(FILE | {"rows": [ROW | {"requested_path": "portable"}]}))
    assert read_results(path).rows[0].requested_path == NO_LANE_ORDER
