"""What `load_safetensors` cannot decode exactly, it refuses by name."""

import json
import os

import ml_dtypes
import numpy as np
import pytest

import vkgemm as vg
from tests.support.checkpoint_files import CHECKPOINTS, NAMES, contents, write, write_shards

GOOD = (CHECKPOINTS / "awq-gemm" / "model.safetensors").read_bytes()
DENSE = {"a": np.ones(4, np.float32), "b": np.ones(4, np.float32)}
GPTQ, COMPRESSED = "gptq-4bit-act-order", "compressed-tensors"


def read_all(path):
    return dict(vg.load_safetensors(path))


def filled(byte):
    return lambda tensor: np.full(tensor.nbytes, byte, np.uint8).view(tensor.dtype).reshape(tensor.shape)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (GOOD[:5], "cut off"),
        (GOOD[:40], "cut off"),
        (GOOD[:-1], "cut off"),
        (GOOD.replace(b"[128,4]", b"[128,5]"), "damaged"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html><html>", "HTML"),
        (b"GGUF\3\0\0\0" + bytes(16), "load_gguf"),
        (b"PK\x03\x04" + bytes(20), "PyTorch"),
        (b"a few lines of text", "not a safetensors file"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_files(data, cause, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(data)
    with pytest.raises(ValueError, match=rf"model\.safetensors': .*{cause}"):
        vg.load_safetensors(tmp_path)


def test_folders_with_no_model_or_several(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        vg.load_safetensors(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match=r"no \.safetensors file"):
        vg.load_safetensors(tmp_path)
    for name in "ab":
        (tmp_path / f"{name}.safetensors").write_bytes(GOOD)
    with pytest.raises(ValueError, match="several models"):
        vg.load_safetensors(tmp_path)


@pytest.mark.parametrize(
    ("lost", "cause"),
    [("model-00002-of-00002.safetensors", "00002.* is missing"), ("model.safetensors.index.json", "not their index")],
)
def test_a_missing_shard_or_index(lost, cause, tmp_path):
    write_shards(tmp_path, DENSE)
    (tmp_path / lost).unlink()
    with pytest.raises(FileNotFoundError, match=cause):
        vg.load_safetensors(tmp_path)


@pytest.mark.parametrize(
    ("home", "cause"),
    [
        ("../model.safetensors", "outside"),
        ("..\\model.safetensors", "outside"),
        ("{parent}/model.safetensors", "outside"),
        ("model-00002-of-00002.safetensors", "does not hold it"),
        (None, "no weight_map"),
    ],
)
def test_a_wrong_index(home, cause, tmp_path):
    folder = write(tmp_path, DENSE) / "model"
    folder.mkdir()
    homes = write_shards(folder, DENSE) | {"a": home and home.format(parent=tmp_path)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    with pytest.raises(ValueError, match=cause):
        vg.load_safetensors(folder)


def test_a_file_that_changes_after_it_was_opened(tmp_path):
    model = vg.load_safetensors(write(tmp_path, DENSE))
    os.truncate(tmp_path / "model.safetensors", 20)
    with pytest.raises(ValueError, match="has changed"):
        model["a"]


@pytest.mark.parametrize("name", NAMES)
def test_no_part_of_a_layer_can_go_missing_in_silence(name, tmp_path):
    tensors, config = contents(name)
    optional = ("input_scale", "weight_format", *["g_idx"] * (config.get("desc_act") is False))
    for lost in (key for key in tensors if not key.endswith(optional)):
        write(tmp_path, {key: each for key, each in tensors.items() if key != lost}, config)
        with pytest.raises(ValueError, match="missing"):
            read_all(tmp_path)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        (GPTQ, None, "no config"),
        (COMPRESSED, None, "no config"),
        (GPTQ, {"quant_method": "hqq"}, "quant_method is 'hqq'"),
        (GPTQ, {"checkpoint_format": "marlin"}, "layout 'marlin'"),
        (GPTQ, {"rotation": "hadamard"}, "rotation"),
        (GPTQ, {"bits": 8}, "bits, 8"),
        ("autogptq-4bit-symmetric", {"checkpoint_format": "gptq_v2"}, "off by one"),
        ("awq-gemm", {"version": "gemv_fast"}, "layout 'gemv_fast'"),
        ("awq-gemm", {"group_size": 128}, "group_size is 128"),
        ("awq-gemm", {"group_size": "64"}, "group_size is '64'"),
        ("fp8-blocks", {"weight_block_size": [128, 128]}, r"shape \(2, 2\)"),
        ("fp8-blocks", {"weight_scale_semantics": "inverse"}, "GPTQModel"),
        (COMPRESSED, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse"),
        (COMPRESSED, {"transform_config": {"config_groups": {"u": {"apply": [{"location": "input"}]}}}}, "rotates"),
        (COMPRESSED, {"config_groups": {}}, "config_groups"),
        (COMPRESSED, {"config_groups": 3}, "malformed"),
    ],
)
def test_configs(name, changes, cause, tmp_path):
    tensors, config = contents(name)
    with pytest.raises(ValueError, match=cause):
        read_all(write(tmp_path, tensors, changes and config | changes))


@pytest.mark.parametrize(
    ("name", "key", "change", "cause"),
    [
        (GPTQ, "layer.g_idx", lambda groups: groups + 1, "each of the layer's 2 groups"),
        (GPTQ, "layer.g_idx", lambda groups: np.arange(256, dtype=np.int32) // 16 % 3 // 2, "groups of 16"),
        (GPTQ, "layer.scales", filled(0xFF), "NaN"),
        (GPTQ, "layer.scales", np.transpose, "shape"),
        (GPTQ, "layer.weight", lambda _: np.ones((32, 256), np.float16), "both quantized and dense"),
        (GPTQ, "layer.pre_quant_scale", lambda _: np.ones(256, np.float16), "meaning is unknown"),
        ("fp8-blocks", "layer.weight", filled(0x7F), "NaN"),
        ("fp8-blocks", "layer.weight", lambda w: w.view(ml_dtypes.float8_e5m2), "F8_E5M2"),
        ("fp8-blocks", "layer.weight", lambda w: w[:, :200], "not a multiple of 32"),
        ("gpt-oss", "experts.down_proj_scales", filled(0xFF), "NaN"),
        ("bitsandbytes", "nf4.weight.quant_map", np.negative, "levels of NF4"),
        ("bitsandbytes", "nf4.weight.quant_state.bitsandbytes__nf4", filled(0x20), "damaged"),
        ("bitsandbytes", "int8.weight_format", filled(2), "tiles"),
        (COMPRESSED, "int4_in_bytes.weight", filled(8), "do not fit"),
        (COMPRESSED, "nvfp4.weight_global_scale", filled(0), "divide"),
        (COMPRESSED, "nvfp4.weight_scale", filled(0x7F), "NaN"),
    ],
)
def test_tensors(name, key, change, cause, tmp_path):
    tensors, config = contents(name)
    with pytest.raises(ValueError, match=rf"cannot decode .*{cause}"):
        read_all(write(tmp_path, tensors | {key: change(tensors.get(key))}, config))
