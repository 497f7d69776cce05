"""When the loaders let go of a file. Windows cannot delete or replace one that is open or mapped."""

import shutil

import numpy as np
import pytest

import vkgemm as vg
from tests.support.gguf_files import WEIGHTS, write, write_shards
from tests.support.held_files import is_held
from tests.support.paths import DATA


def test_closing_releases_every_shard(tmp_path):
    shards = write_shards(tmp_path)
    with vg.load_gguf(shards[1]) as model:
        np.testing.assert_array_equal(model["w2"], WEIGHTS["w2"])
        assert all(map(is_held, shards))
    assert not any(map(is_held, shards))
    model.close()
    assert (list(model), model.metadata["general.architecture"]) == (list(WEIGHTS), "llama")
    with pytest.raises(ValueError, match="cannot read 'w0', since the file is closed"):
        model["w0"]


@pytest.mark.parametrize("format", ["F32", "Q8_0"])
def test_a_tensor_outlives_the_closing_and_holds_the_file_until_it_goes(tmp_path, format):
    stored = vg.quantize(np.arange(64).reshape(2, 32), format)
    with vg.load_gguf(path := write(tmp_path / "model.gguf", {"w": stored})) as model:
        w = model["w"]
    np.testing.assert_array_equal(vg.dequantize(w), vg.dequantize(stored))
    assert is_held(path)
    del w
    assert not is_held(path)


def test_an_array_on_the_device_holds_no_file(tmp_path, device):
    stored = vg.quantize(np.arange(64).reshape(2, 32), "Q8_0")
    with vg.load_gguf(path := write(tmp_path / "model.gguf", {"w": stored, "x": np.ones((1, 32), "f4")})) as model:
        w = vg.asarray(model["w"], device=device)
        y = vg.linear(model["x"], w)
    assert not is_held(path)
    np.testing.assert_allclose(np.asarray(y)[0], vg.dequantize(stored).sum(1), rtol=2e-3)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda shards: shards.pop().unlink(), "1 missing"),
        (lambda shards: shards[2].write_bytes(shards[2].read_bytes()[:40]), "cut off"),
        (lambda shards: shutil.copy(shards[1], shards[2]), "this is shard 2 of 3"),
        (lambda shards: shards[2].write_bytes(shards[2].read_bytes().replace(b"w2", b"w1")), "duplicate"),
    ],
)
def test_a_refused_model_can_be_fetched_again_while_its_error_is_kept(tmp_path, damage, cause):
    damage(shards := write_shards(tmp_path))
    with pytest.raises((ValueError, FileNotFoundError), match=cause) as kept:
        vg.load_gguf(shards[0])
    assert not any(map(is_held, shards)), kept


def test_safetensors_are_never_held_and_close_alike(tmp_path):
    folder = shutil.copytree(DATA / "checkpoints" / "gptq-2bit", tmp_path / "model")
    with vg.load_safetensors(folder) as model:
        w = model["layer.weight"]
        assert not any(map(is_held, list(folder.iterdir())))
    assert model.shapes == {"layer.weight": w.shape}
    with pytest.raises(ValueError, match=r"cannot read 'layer\.weight', since the file is closed"):
        model["layer.weight"]


def test_a_refused_safetensors_file_is_not_held_by_its_error(tmp_path):
    (path := tmp_path / "model.safetensors").write_bytes(b"\x10\0\0\0\0\0\0\0{")
    with pytest.raises(ValueError, match="cut off") as kept:
        vg.load_safetensors(path)
    assert not is_held(path), kept
