"""`vkgemm tune`."""

import json
import time

import numpy as np
import pytest

import vkgemm as vg
from tests.support import gguf_files
from tests.support.tuning_script import VERSION_1, W, X, file, interrupt, rank, refuse, script, three
from vkgemm._cache import store
from vkgemm._cli import main
from vkgemm._tuning import layers
from vkgemm._weights.samples import random_weights

__all__ = ["file", "script", "three"]  # fixtures


@pytest.fixture
def cli(device, capsys, monkeypatch):
    """Run the command on the session's device, which keeps its pipelines."""
    monkeypatch.setattr(vg.Device, "__exit__", lambda *_: None)
    monkeypatch.setattr(vg, "Device", lambda selector, **_: device)
    return lambda *argv: (main(["tune", *map(str, argv)]), *capsys.readouterr())


@pytest.fixture
def model(tmp_path):
    tensors = {
        "token_embd.weight": random_weights("Q8_0", (64, 512)),
        "[/red]\x1b[2J": W,
        "output.weight": W,
        "norm": X[0],
        "experts": random_weights("Q4_0", (2, 8, 32)),
        "staging": vg.from_blocks(np.zeros((8, 292), np.uint8), "Q8_K", (8, 256)),
    }
    return gguf_files.write(tmp_path / "model.gguf", tensors)


def test_the_command_tunes_each_distinct_layer(cli, script, model, device):
    script.times[1] = 500.0
    status, out, err = cli(model, "-m", "2", "--json")
    report = json.loads(out)
    assert (status, err) == (0, "")
    assert report["left_out"] == {"only matrices are tuned": ["experts"], "no kernel reads Q8_K": ["staging"]}
    assert [(row["shape"], row["status"], row["default_us"], row["time_us"]) for row in report["rows"]] == [
        ("32x512", "tuned", 1000, 500)
    ]
    assert rank(vg.explain(vg.linear, X, W)) == 1


def test_tensor_names_stay_text(cli, script, model):
    status, out, _ = cli(model, "-m", "2")
    assert (status, r"([/red]\x1b[2J)" in out, "\x1b" in out) == (0, True, False)


def test_the_budget_is_for_all_cases(cli, monkeypatch):
    monkeypatch.setattr(time, "monotonic", iter(range(10**6)).__next__)
    status, out, err = cli("--budget", "0.5", "-m", "1,2", "--json")
    assert "2 of 2 cases ran out of time, and saved nothing" in err
    assert (status, {row["reason"] for row in json.loads(out)["rows"]}) == (0, {"out of time"})
    assert [(layer.format, *layer.weights.shape) for layer in layers.common_layers(False)] == list(layers.COMMON_LAYERS)


def test_exit_statuses(cli, script, model, device, tmp_path):
    for argv in (("--budget", "0"), ("--budget", "soon"), (tmp_path / "missing.gguf",), (VERSION_1,)):
        status, out, err = cli(*argv)
        assert (status, out, err.count("\n")) == (2, "", 1)
    script.faults = dict.fromkeys(range(3), refuse)
    assert cli(model, "-m", "2")[0] == 1
    script.faults, script.times[2] = {}, interrupt
    status, out, _ = cli(model, "-m", "2", "--json")
    assert (status, json.loads(out)["rows"], len(store.load(device.caps))) == (130, [], 1)


def test_a_models_joined_products_and_float16_rows_are_tuned():
    sizes = {"attn_q": 64, "attn_k": 16, "attn_v": 16, "attn_output": 24, "ffn_gate": 48, "ffn_up": 48}
    model = {
        f"blk.{i}.{name}.weight": random_weights("Q8_0" if (i, name) == (1, "attn_v") else "Q4_0", (n, 32))
        for i in range(2)
        for name, n in sizes.items()
    }
    found = {(layer.format, len(layer.weights), layer.x_dtype) for layer in layers.model_layers(model)[0]}
    apart = {("Q4_0", n, "float32") for n in sizes.values()} | {("Q8_0", 16, "float32")}
    assert found - apart == {("Q4_0", 96, "float32"), ("Q4_0", 80, "float32"), ("Q4_0", 24, "float16")}
