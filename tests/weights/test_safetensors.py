"""`load_safetensors` gives each maker's own decoding of the files that it wrote."""

import json
import os
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import vkgemm as vg
from tests.support.checkpoint_files import CHECKPOINTS, NAMES, contents, decoded, write, write_shards
from vkgemm._weights.safetensors import blocks

# These makers round: the first to bfloat16, and the second in another order.
ROUNDED = {"nvfp4.weight": 2.0**-8, "int8.weight": 2.0**-22}


def assert_decodes_like_its_maker(model, name):
    expected = decoded(name)
    assert dict(model.shapes) == {key: each.shape for key, each in expected.items()}
    for key, w in model.items():
        assert isinstance(w, vg.Quantized)
        assert_allclose(vg.dequantize(w), expected[key], rtol=ROUNDED.get(key, 0), err_msg=key)


def gptq_words(codes, bits):
    """Along the first axis, by Python's long integers."""
    columns = (sum(int(code) << bits * place for place, code in enumerate(column)) for column in codes.T)
    return np.array([np.frombuffer(each.to_bytes(len(codes) * bits // 8, "little"), "<i4") for each in columns]).T


@pytest.mark.parametrize("band", [1, blocks.BAND_WEIGHTS], ids=["many bands", "one band"])
@pytest.mark.parametrize("name", NAMES)
def test_layers_decode_as_their_maker_decodes_them(name, band, monkeypatch):
    monkeypatch.setattr(blocks, "BAND_WEIGHTS", band)
    model = vg.load_safetensors(CHECKPOINTS / name)
    assert_decodes_like_its_maker(model, name)
    assert model.nbytes == pytest.approx(sum(w.nbytes for w in model.values()), rel=0.2)


@pytest.mark.thorough
@pytest.mark.parametrize("name", NAMES)
def test_the_device_decodes_them_alike(name, device):
    expected = decoded(name)
    for key, w in vg.load_safetensors(CHECKPOINTS / name).items():
        stored = vg.asarray(w, device=device)
        assert (stored.format, stored.shape, stored.nbytes) == (w.format, w.shape, w.nbytes)
        assert_allclose(stored.numpy(), expected[key], rtol=ROUNDED.get(key, 0), err_msg=key)


@pytest.mark.parametrize("name", ["gptq-4bit-act-order", "awq-gemm", "bitsandbytes", "gpt-oss"])
def test_a_layer_may_span_shards(name, tmp_path):
    tensors, config = contents(name)
    (write(tmp_path, {}, config) / "model.safetensors").unlink()
    write_shards(tmp_path, tensors)
    assert_decodes_like_its_maker(vg.load_safetensors(tmp_path), name)
    assert_decodes_like_its_maker(vg.load_safetensors(tmp_path / "model.safetensors.index.json"), name)


def test_dense_tensors_come_as_stored(tmp_path):
    types = (np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.int64, np.uint8, np.bool_)
    tensors = {f"{np.dtype(each)}.weight": np.arange(6).reshape(2, 3).astype(each) for each in types}
    tensors |= {"scalar": np.array(2.5), "empty": np.zeros((0, 4), np.float32), "layer.input_scale": np.ones(1)}
    model = vg.load_safetensors(str(write(tmp_path, tensors)))
    assert (set(model), model.nbytes) == (set(tensors), sum(each.nbytes for each in tensors.values()))
    for key, each in tensors.items():
        assert_array_equal(model[key], each, strict=True)
    assert model.get("absent") is None


@pytest.mark.skipif(os.name == "nt", reason="needs symbolic links")
def test_a_hub_s_links_are_followed(tmp_path):
    (tmp_path / "snapshot").mkdir()
    blob = write(tmp_path, {"w": np.arange(6)}) / "model.safetensors"
    (tmp_path / "snapshot" / "model.safetensors").symlink_to(blob)
    assert_array_equal(vg.load_safetensors(tmp_path / "snapshot")["w"], np.arange(6))


@pytest.mark.parametrize("name", ["bitsandbytes", "gpt-oss"])
def test_layers_that_describe_themselves_need_no_config(name, tmp_path):
    assert_decodes_like_its_maker(vg.load_safetensors(write(tmp_path, contents(name)[0])), name)


@pytest.mark.parametrize(
    ("name", "file", "config"),
    [
        ("autogptq-3bit", "quantize_config.json", {"bits": 3, "group_size": 64}),
        ("gptq-v2-4bit", "quantize_config.json", {"bits": 4, "group_size": 32, "checkpoint_format": "gptq_v2"}),
        ("awq-gemv", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMV"}),
    ],
)
def test_the_config_may_be_in_the_maker_s_own_file(name, file, config, tmp_path):
    (write(tmp_path, contents(name)[0]) / file).write_text(json.dumps(config))
    assert_decodes_like_its_maker(vg.load_safetensors(tmp_path / "model.safetensors"), name)


def test_each_gptq_layer_may_have_its_own_bits(tmp_path):
    tensors, config = contents("gptq-2bit")
    config |= {"bits": 4, "group_size": 128, "dynamic": {"+:layer": {"bits": 2, "group_size": 64}}}
    assert_decodes_like_its_maker(vg.load_safetensors(write(tmp_path, tensors, config)), "gptq-2bit")


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_long_groups_with_no_g_idx_and_zeros_that_wrap(bits, tmp_path):
    rng = np.random.default_rng(bits)
    codes, zeros = rng.integers(2**bits, size=(512, 32)), rng.integers(2**bits, size=(2, 32))
    scales, zeros[0, 3] = rng.uniform(0.01, 0.02, zeros.shape).astype(np.float16), 0
    stored = {"qweight": gptq_words(codes, bits), "qzeros": gptq_words((zeros.T - 1) % 2**bits, bits).T}
    tensors = {f"layer.{key}": each for key, each in (stored | {"scales": scales}).items()}
    model = vg.load_safetensors(write(tmp_path, tensors, {"quant_method": "gptq", "bits": bits, "group_size": 256}))
    assert model["layer.weight"].format == f"INT{bits}_G128"
    assert_array_equal(vg.dequantize(model["layer.weight"]).T, (codes - zeros.repeat(256, 0)) * scales.repeat(256, 0))


def test_every_fp8_code_and_a_ragged_edge_of_blocks(tmp_path, device):
    codes = np.resize(np.setdiff1d(np.arange(256), (0x7F, 0xFF)), (130, 256)).astype(np.uint8)
    weight, scales = codes.view(ml_dtypes.float8_e4m3fn), np.array([[0.3, 1e-5], [7, 0.01]], np.float32)
    tensors = {"l.weight": weight, "l.weight_scale_inv": scales, "l.input_scale": scales[0, 0], "l.bias": scales[0]}
    model = vg.load_safetensors(write(tmp_path, tensors, {"quant_method": "fp8", "weight_block_size": [128, 128]}))
    assert list(model) == ["l.bias", "l.weight"]
    expected = weight.astype(np.float32) * scales.repeat(128, 0).repeat(128, 1)[:130]
    assert_array_equal(vg.dequantize(model["l.weight"]), expected)
    assert_array_equal(vg.asarray(model["l.weight"], device=device).numpy(), expected)


def test_only_a_quantizer_s_scales_are_hidden(tmp_path):
    codes, one, many = np.ones((32, 32), ml_dtypes.float8_e4m3fn), np.ones((), np.float32), np.ones(8, np.float32)
    layers = {"attn.k_proj.weight": codes, "attn.k_proj.weight_scale": one, "up": codes[None], "up_scale": one[None]}
    added = dict.fromkeys(("attn.k_proj.input_scale", "attn.k_proj.k_scale", "attn.v_scale", "up_input_scale"), one)
    own = {"altup.correct_output_scale": many, "mlp.output_scale": one, "attn.q_scale": many, "norm_k_scale": one}
    model = vg.load_safetensors(write(tmp_path, layers | added | own, {"quant_method": "fp8"}))
    assert set(model) == {"attn.k_proj.weight", "up", *own}


def test_an_adapter_loads_beside_a_model_of_any_kind(tmp_path):
    write(tmp_path, {"lora_A.weight": np.ones((2, 4), np.float32)}, {"quant_method": "hqq"})
    assert list(vg.load_safetensors(tmp_path / "model.safetensors")) == ["lora_A.weight"]


def test_opening_reads_no_weights_and_a_layer_needs_little_more_than_its_size(tmp_path, peak_memory):
    n, k = 4096, 8192
    zeros = {"l.qzeros": np.zeros((k // 128, n // 8), np.int32), "l.scales": np.ones((k // 128, n), np.float16)}
    tensors = zeros | {"l.qweight": np.zeros((k // 8, n), np.int32), "l.g_idx": np.arange(k, dtype=np.int32) % 64}
    write(tmp_path, tensors, {"quant_method": "gptq", "bits": 4, "group_size": 128})
    tracemalloc.reset_peak()
    before = peak_memory()
    model = vg.load_safetensors(tmp_path)
    assert "l.weight" in model
    assert peak_memory() - before < model.nbytes / 20
    assert model["l.weight"].nbytes == model.nbytes
    assert peak_memory() - before < 2.5 * model.nbytes
