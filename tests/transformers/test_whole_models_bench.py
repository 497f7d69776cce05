"""The benchmark behind the README's table."""

import json

import gguf
import pytest

from bench import drafts, whole_models
from bench.synthetic_files import MODELS
from vkgemm.transformers import load


@pytest.mark.thorough
def test_every_models_file_loads_with_its_shapes(tmp_path):
    assert whole_models.main(["--small", "--write-only", "--folder", str(tmp_path)]) == 0
    for name, shapes in MODELS.items():
        path = tmp_path / f"{name}-small.gguf"
        stored = sum(int(each.n_elements) for each in gguf.GGUFReader(path).tensors if "rope" not in each.name)
        model = load(path)[0]
        assert model.config.num_hidden_layers == shapes.shrunk().layers
        assert model.num_parameters() == pytest.approx(stored, abs=4)  # layers' scales and a router's bias are buffers


@pytest.mark.rare
def test_a_model_that_fails_costs_only_its_own_row(tmp_path):
    (tmp_path / "llama3-8b-small.gguf").write_bytes(b"damaged")
    arguments = ["--small", "--folder", str(tmp_path), "--out", str(tmp_path / "out.json")]
    assert whole_models.main([*arguments, "--only", "llama3-8b", "qwen3-0.6b"]) == 1
    (row,) = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert row.pop("model") == "qwen3-0.6b"
    assert {"generation", "sampled_generation", "prompt", "late_generation", "padded_generation", "dispatches"} <= set(
        row
    )
    assert min(row.values()) > 0


@pytest.mark.rare
def test_drafts_are_timed_on_a_model_with_a_head(tmp_path):
    assert drafts.main(["--small", "--only", drafts.WITH_HEAD, "--out", str(tmp_path / "out.json")]) == 0
    (row,) = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert min(row[name] for name in drafts.TARGETS[drafts.WITH_HEAD]) > 0
