"""A file that llama.cpp's converter wrote gives the logits of its source, and its matrices stay quantized."""

import copy

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import vkgemm as vg
from tests.support.checkpoints import with_weights_of, write_tokenizer
from tests.support.gguf_files import write
from tests.support.paths import DATA
from vkgemm._checkpoints.architectures import ARCHITECTURES, VARIANTS
from vkgemm._checkpoints.gguf_config import model_settings
from vkgemm.torch._quantization.quantize import matrices_of
from vkgemm.transformers import load
from vkgemm.transformers._loading.quantizer import Quantizer

FILES = {path.stem: path for path in sorted((DATA / "converted").glob("*.gguf"))}
THOROUGH = {"qwen35"}
# These models magnify an error by up to 12.5, and both operands of a product are rounded to 11 bits.
IN_FLOAT16 = 12.5 * 2**-11 * 2**0.5
KEPT_IN_FLOATS = ("router.weight", "router.proj.weight", "expert_gate.weight", "wpe.weight", "kv_b_proj.weight")


def marked(name):
    return pytest.param(name, marks=pytest.mark.thorough if name in THOROUGH else pytest.mark.rare)


@pytest.fixture
def loaded(tmp_path):
    return lambda path, **options: load(path, tokenizer=write_tokenizer(tmp_path), **options)[0]


def floats_in(model):
    """The matrices that are not quantized, but for routers and for the one that the file holds half transposed."""
    weights = {name: model.get_parameter(name) for name, _ in matrices_of(model)}
    floats = [name for name, each in weights.items() if not hasattr(each, "format")]
    return [name for name in floats if not name.endswith(KEPT_IN_FLOATS)]


def assert_near_the_source(logits, name, most_error):
    """At every position."""
    expected = np.load(FILES[name].with_suffix(".npz"))["logits"]
    errors = np.linalg.norm(logits[0].detach().cpu().numpy() - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < most_error


def ids_of(name):
    return torch.from_numpy(np.load(FILES[name].with_suffix(".npz"))["ids"])[None]


def assert_holds_the_source(model, name):
    """transformers' own model on the CPU, with our config and weights, has no float16 to hide a mistake."""
    config = copy.deepcopy(model.config)
    cpu = AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager")
    assert_near_the_source(with_weights_of(model, cpu).eval()(ids_of(name)).logits, name, 1e-5)


@torch.no_grad()
def assert_runs_as_the_source(model, name):
    """For the whole prompt, and for its last tokens one at a time."""
    ids = ids_of(name).to("vk")
    steps = [model(ids[:, :8], use_cache=True)]
    for place in range(8, ids.shape[1]):
        steps.append(model(ids[:, place : place + 1], cache=steps[-1].cache, use_cache=True))
    for logits in model(ids).logits, torch.cat([each.logits for each in steps], 1):
        assert_near_the_source(logits, name, IN_FLOAT16)


@pytest.mark.parametrize(
    "name", [each if each == "qwen35" else pytest.param(each, marks=pytest.mark.thorough) for each in FILES]
)
def test_a_file_holds_its_source_s_model(loaded, name):
    model = loaded(FILES[name])
    assert floats_in(model) == []
    assert_holds_the_source(model, name)


@pytest.mark.parametrize("name", list(map(marked, FILES)))
def test_a_file_gives_its_source_s_logits(loaded, name):
    assert_runs_as_the_source(loaded(FILES[name]), name)


def test_every_row_has_a_file():
    files = map(vg.load_gguf, FILES.values())
    covered = {(file.metadata["general.architecture"], model_settings(file)["model_type"]) for file in files}
    rows = {(name, row.model_type) for name in ARCHITECTURES for row in VARIANTS.get(name, {}).values()}
    rows |= {(name, row.model_type) for name, row in ARCHITECTURES.items()}
    assert rows - covered == {("llama", "mistral")}  # the converter drops its window; test_load.py has one


def edited(folder, name, change, keys=()):
    """A copy of the file, whose tensors `change` has edited."""
    file = vg.load_gguf(FILES[name])
    tensors, architecture = dict(file), file.metadata["general.architecture"]
    change(tensors)

    def describe(writer):
        for key, value in (file.metadata | dict(keys)).items():
            if key.startswith(f"{architecture}.") and value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    return write(folder / "edited.gguf", tensors, describe, architecture)


def source_of_qwen_3_next(tensors):
    """Older files have the delta rule's projections as the source has: q, k, v and z for each of two key heads."""
    qkv, z = (vg.dequantize(tensors.pop(f"blk.0.{part}.weight")) for part in ("attn_qkv", "attn_gate"))
    by_head = [each.reshape(2, -1, 32) for each in (*np.split(qkv, [32, 64]), z)]
    tensors["blk.0.ssm_in.weight"] = vg.quantize(np.hstack(by_head).reshape(-1, 32), "Q8_0")


def source_of_deepseek(tensors):
    """Older files have the latent's projection whole."""
    for layer in range(2):
        k, v = (vg.dequantize(tensors.pop(f"blk.{layer}.attn_{part}_b.weight")) for part in "kv")
        tensors[f"blk.{layer}.attn_kv_b.weight"] = np.hstack([k.swapaxes(1, 2), v]).reshape(-1, 32)


OLD_HEADS = {"key_length": 40, "value_length": 16, "key_length_mla": None, "value_length_mla": None}


@pytest.mark.rare
@pytest.mark.parametrize(
    ("name", "change", "keys"),
    [
        ("qwen3next", source_of_qwen_3_next, {}),
        ("deepseek2-v3", source_of_deepseek, {f"deepseek2.attention.{key}": each for key, each in OLD_HEADS.items()}),
    ],
)
def test_a_file_in_an_older_layout(tmp_path, loaded, name, change, keys):
    assert_holds_the_source(loaded(edited(tmp_path, name, change, keys)), name)


def test_a_format_leaves_alone_what_the_file_has_quantized(loaded):
    assert_holds_the_source(loaded(FILES["deepseek2-v3"], format="Q4_0"), "deepseek2-v3")


def ups_in_float16(tensors):
    """Which holds them exactly."""
    ups = [name for name in tensors if ".ffn_up" in name]
    tensors.update({name: vg.dequantize(tensors[name], np.float16) for name in ups})


RARELY = ("qwen35moe", "granitehybrid-moe", "granitehybrid", "llama4", "deepseek2-v3")


@pytest.mark.parametrize("name", [pytest.param("qwen3moe", marks=pytest.mark.thorough), *map(marked, RARELY)])
def test_a_gate_and_an_up_of_two_formats_stay_so(tmp_path, loaded, name):
    model = loaded(edited(tmp_path, name, ups_in_float16))
    formats = {key: each.format for key, each in model.named_parameters() if hasattr(each, "format")}
    assert floats_in(model) == []
    assert all((format == "F16") == (".up_proj" in key) for key, format in formats.items())
    assert_runs_as_the_source(model, name)


@pytest.mark.rare
def test_experts_of_two_formats_give_the_same_with_gradients_on(tmp_path, loaded):
    model = loaded(edited(tmp_path, "qwen3moe", ups_in_float16))
    assert_near_the_source(model(ids_of("qwen3moe").to("vk")).logits, "qwen3moe", IN_FLOAT16)


def test_nvfp4_weights_take_their_scale(tmp_path, loaded):
    blocks = np.random.default_rng(0).integers(0, 64, (4, 32, 36), np.uint8)  # so each block's scale is finite
    weights = vg.from_blocks(blocks[0], "NVFP4", (32, 64))
    scales = {"blk.0.ffn_down.scale": np.float32([0.3]), "blk.0.ffn_down.input_scale": np.float32([7])}
    path = edited(tmp_path, "llama", lambda tensors: tensors.update(scales | {"blk.0.ffn_down.weight": weights}))
    weight = loaded(path).model.layers[0].mlp.down_proj.weight
    assert weight.format == "NVFP4_ROW"
    np.testing.assert_allclose(weight.cpu().numpy(), 0.3 * vg.dequantize(weights), rtol=1e-6)


def test_weights_of_any_other_format_take_their_scale_too(tmp_path, loaded):
    path = edited(tmp_path, "llama", lambda tensors: tensors.update({"blk.0.ffn_down.scale": np.float32([0.25])}))
    expected = 0.25 * vg.dequantize(vg.load_gguf(path)["blk.0.ffn_down.weight"])
    assert np.array_equal(loaded(path).model.layers[0].mlp.down_proj.weight.detach().cpu().numpy(), expected)


def setting(name, *shape):
    return lambda tensors: tensors.update({name: np.ones(shape, "f4")})


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("qwen35", setting("blk.0.odd.weight", 32), r"no use for 1 tensors: \['blk\.0\.odd\.weight"),
        ("qwen35", setting("blk.3.attn_norm.weight", 32), r"no use for 1 tensors: \['blk\.3\.attn_norm"),
        ("qwen35", setting("blk.0.ssm_beta_alpha.weight", 11, 32), r"no use for.*blk\.0\.ssm_beta_alpha"),
        ("qwen35", setting("blk.0.ssm_a", 7), r"'blk\.0\.ssm_a' has an axis of 7, but its keys make that 6"),
        ("llama-fused", setting("blk.0.attn_k.weight", 32, 32), r"no use for.*blk\.0\.attn_qkv\.weight"),
        ("llama", setting("blk.0.attn_q.scale", 64), r"'blk\.0\.attn_q\.scale' must have one value for each matrix"),
        ("llama", setting("blk.0.attn_k.weight", 24, 32), r"'blk\.0\.attn_k\.weight' has an axis of 24"),
        ("llama", lambda tensors: tensors.pop("blk.1.ffn_up.weight"), r"lacks 1 tensors: \['blk\.1\.ffn_up"),
    ],
)
def test_a_wrong_tensor_is_named_before_any_weight_loads(tmp_path, monkeypatch, loaded, name, change, message):
    monkeypatch.setattr(Quantizer, "place", lambda *_: pytest.fail("a weight was loaded"))
    with pytest.raises(ValueError, match=message):
        loaded(edited(tmp_path, name, change))


@pytest.mark.rare
def test_llama_4_s_experts_give_the_same_with_gradients_on(loaded):
    assert_near_the_source(loaded(FILES["llama4"])(ids_of("llama4").to("vk")).logits, "llama4", IN_FLOAT16)
