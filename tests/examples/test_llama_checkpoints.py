"""Checkpoints that the Llama example once ran wrongly or refused. tests/transformers compares it with that library."""

import re
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import vkgemm as vg
from bench.model_accuracy import prefill_logits
from bench.model_reference import reference_logits
from examples.llama import from_gguf, from_hugging_face, text
from examples.llama.checkpoint import Checkpoint
from examples.llama.model import Model
from tests.examples.test_llama_example import (
    CONFIG,
    HUGGING_FACE_NAMES,
    IDS,
    TEMPLATE,
    TOKENS,
    assert_matches_reference,
    encoded,
    random_weights,
    refusal,
    short_chunks,  # noqa: F401
    write_folder,
    write_gguf,
)
from tests.support.hub import NAME, Hub
from tests.support.paths import DATA


def in_q8_0(weights):
    return encoded(weights, lambda name: "Q8_0")


@pytest.fixture(scope="module")
def tensors():
    return in_q8_0(random_weights("llama"))


def test_a_tied_copy_is_uploaded_once_and_an_own_output_table_is_kept(tmp_path):
    weights = random_weights("llama")
    checkpoint = from_hugging_face.load(write_folder(tmp_path, weights, "llama", tie_word_embeddings=True), "F32")
    np.testing.assert_array_equal(checkpoint.tensors["output.weight"], weights["output.weight"])
    weights["output.weight"] = weights["token_embd.weight"]
    checkpoint = from_hugging_face.load(write_folder(tmp_path, weights, "llama", tie_word_embeddings=True), "F32")
    assert "output.weight" not in checkpoint.tensors


def test_a_tied_table_stored_only_as_the_output(tmp_path):
    weights = random_weights("llama")
    del weights["token_embd.weight"]
    checkpoint = from_hugging_face.load(write_folder(tmp_path, weights, "llama", tie_word_embeddings=True), "F32")
    np.testing.assert_array_equal(checkpoint.tensors["token_embd.weight"], weights["output.weight"])
    assert "output.weight" not in checkpoint.tensors


def test_saved_truncation_and_padding_leave_the_prompt_whole(tmp_path, tensors):
    tokenizer = text.from_gguf(vg.load_gguf(write_gguf(tmp_path / "m.gguf", tensors)).metadata).tokenizer
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=20, pad_token="!")
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert [TOKENS[id] for id in text.from_hugging_face(str(tmp_path)).encode("abcde")] == ["<s>", *"abcde"]


def test_a_template_that_marks_the_generation(tmp_path, tensors):
    codec = text.from_gguf(vg.load_gguf(write_gguf(tmp_path / "m.gguf", tensors)).metadata)
    marked = replace(codec, template=TEMPLATE + "{% generation %}12{% endgeneration %}")
    assert marked.encode("hi") == [*codec.encode("hi"), TOKENS.index("12")]


@pytest.mark.parametrize(
    ("keys", "divisor"),
    [
        ({"scaling.factor": 4.0}, 4),
        ({"scale_linear": 2.0}, 2),
        ({"scaling.type": "linear", "scaling.factor": 1.0}, 1),
        ({"scaling.type": "none", "scaling.factor": 4.0}, 1),
    ],
)
def test_linear_rope_scaling_in_gguf(tmp_path, tensors, keys, divisor):
    table = np.linspace(1, 8, 16, dtype=np.float32)
    keys = {f"llama.rope.{key}": value for key, value in keys.items()}
    checkpoint = from_gguf.load(write_gguf(tmp_path / "m.gguf", tensors | {"rope_freqs.weight": table}, **keys))
    np.testing.assert_array_equal(checkpoint.tensors["rope_freqs.weight"], table * divisor)


@pytest.mark.rare
def test_yarn_and_a_sliding_window_in_gguf(device, tmp_path, tensors):
    keys = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 12}
    keys = {f"llama.{key}": value for key, value in (keys | {"attention.sliding_window": 5}).items()}
    model = Model(from_gguf.load(write_gguf(tmp_path / "m.gguf", tensors, **keys)), len(IDS), device)
    # In 12 positions, pair 0 turns under 32 times and pair 2 under once, so the blend runs from 0 to 2.
    divisors = np.array([1, 1 / (0.5 + 0.5 / 4)] + [4] * 14, np.float32)
    config = replace(CONFIG, rope_gain=1 + 0.1 * np.log(4), window=5)
    assert_matches_reference(model, tensors | {"rope_freqs.weight": divisors}, config)


def test_a_file_from_the_converter_gives_its_source_s_logits(device):
    source = np.load(DATA / "converted" / "qwen3-yarn-attn_factor.npz")
    model = Model(from_gguf.load(DATA / "converted" / "qwen3-yarn-attn_factor.gguf"), source["ids"].size, device)
    logits = prefill_logits(model, source["ids"].ravel().tolist())
    assert np.linalg.norm(logits - source["logits"]) < 5e-3 * np.linalg.norm(source["logits"])


def test_a_gguf_key_that_would_be_dropped_is_refused(tmp_path, tensors):
    with pytest.raises(ValueError, match=r"cannot apply 'llama\.logit_scale'"):
        from_gguf.load(write_gguf(tmp_path / "m.gguf", tensors, **{"llama.logit_scale": 8.0}))


def test_hub_weights_of_another_name(tmp_path, monkeypatch):
    hub, weights = Hub(tmp_path, monkeypatch), random_weights("llama")
    write_folder(hub.repository, weights, "llama")
    (hub.repository / "model.safetensors").rename(hub.repository / "gptq_model-4bit.safetensors")
    np.testing.assert_array_equal(
        from_hugging_face.load(NAME, "F32").tensors["output.weight"], weights["output.weight"]
    )


@pytest.mark.rare
@pytest.mark.parametrize(("head_dim", "architecture"), [(100, "llama"), (120, "qwen3")])
def test_odd_head_sizes(device, tmp_path, head_dim, architecture):
    c = replace(CONFIG, layers=1, heads=8, head_dim=head_dim)
    tensors = in_q8_0(random_weights(architecture, c=c))
    model = Model(from_gguf.load(write_gguf(tmp_path / "m.gguf", tensors, architecture, c)), len(IDS), device)
    assert_matches_reference(model, tensors, c)


@pytest.mark.rare
def test_large_query_and_key_biases(device):
    c, weights = replace(CONFIG, rope_base=1e12), random_weights("qwen2")
    for part in "qk":  # as in Qwen2's first layer, on the pairs that turn slowest
        weights[f"blk.0.attn_{part}.bias"].reshape(-1, 16)[:, -2:] = 300
        weights[f"blk.0.attn_{part}.weight"].reshape(-1, 16, c.width)[:, -2:] *= 0.01
    tensors = in_q8_0(weights)
    model = Model(Checkpoint(c, tensors), len(IDS), device)
    assert_matches_reference(model, tensors, c)
    assert [layer.dtype for layer in model.layers] == [np.float32, np.float16]


def test_activations_past_float16_give_the_right_tokens(device):
    prompt, weights = IDS[:12], random_weights("llama")
    for larger, smaller in ("attn_v", "attn_output"), ("ffn_up", "ffn_down"):
        weights[f"blk.1.{larger}.weight"] *= 2.0**16
        weights[f"blk.1.{smaller}.weight"] /= 2.0**12
    tensors = in_q8_0(weights)
    model = Model(Checkpoint(CONFIG, tensors), len(IDS), device)
    answer = list(model.generate(prompt))
    assert model.layers[1].dtype is np.float32
    expected = reference_logits(Checkpoint(CONFIG, tensors), prompt + answer[:-1])[11:]
    np.testing.assert_allclose(expected[np.arange(13), answer], expected.max(axis=1), atol=0.05)


def test_an_overflow_in_the_middle_of_an_answer(device, tensors):
    model = Model(Checkpoint(CONFIG, tensors), len(IDS), device)
    tokens = model.generate(IDS[:9])
    answer = [next(tokens) for _ in range(3)]
    model.layers[0].cache.v[:, :, 3] = np.inf
    answer += tokens
    expected = reference_logits(Checkpoint(CONFIG, tensors), IDS[:9] + answer[:-1])[8:]
    np.testing.assert_allclose(expected[np.arange(16), answer], expected.max(axis=1), atol=0.05)


def test_logits_that_are_never_finite_are_an_error(device, tmp_path, tensors, capsys):
    damaged = tensors | {"output_norm.weight": np.full(CONFIG.width, np.nan, np.float32)}
    file = write_gguf(tmp_path / "m.gguf", damaged)
    assert "not finite even in float32" in refusal(capsys, file, "--context", "24", prompt="x" * 9)


def nibbles(codes, order=range(8)):
    """Each eight along the last axis in a word. `order` says which of them is lowest, and so on."""
    eights = codes.reshape(len(codes), -1, 8)[..., list(order)].astype(np.uint32)
    return np.bitwise_or.reduce(eights << np.arange(0, 32, 4, dtype=np.uint32), axis=-1).view(np.int32)


@pytest.mark.rare
@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_gptq_with_act_order_and_awq(device, tmp_path, method):
    c, rng = replace(CONFIG, layers=1), np.random.default_rng(2)
    weights = random_weights("llama", c=c)
    settings = {"quant_method": method, "bits": 4, "group_size": 32, "desc_act": method == "gptq", "sym": False}
    folder = write_folder(tmp_path, weights, "llama", c=c, quantization_config=settings)
    stored = load_file(tmp_path / "model.safetensors")
    for name in [name for name, w in weights.items() if name.startswith("blk") and w.ndim == 2]:
        stem, (n, k) = name.removesuffix("weight"), weights[name].shape
        for pattern, replacement in HUGGING_FACE_NAMES.items():
            stem = re.sub(pattern, replacement, stem)
        codes, zeros = rng.integers(0, 16, (k, n)), rng.integers(7, 10, (k // 32, n))
        scales, groups = rng.uniform(0.03, 0.05, zeros.shape).astype(np.float16), np.arange(k, dtype=np.int32) // 32
        if method == "gptq":
            groups = rng.permutation(groups)
            parts = {"qweight": nibbles(codes.T).T, "qzeros": nibbles(zeros - 1), "g_idx": groups}
            parts["bias"] = np.zeros(n, np.float16)
        else:
            parts = {key: nibbles(x, [0, 2, 4, 6, 1, 3, 5, 7]) for key, x in (("qweight", codes), ("qzeros", zeros))}
        del stored[f"{stem}weight"]
        stored |= {stem + key: np.ascontiguousarray(x) for key, x in (parts | {"scales": scales}).items()}
        weights[name] = ((codes - zeros[groups]) * scales[groups]).T.astype(np.float32)
    save_file(stored, tmp_path / "model.safetensors")
    tables = in_q8_0({name: weights[name] for name in ("token_embd.weight", "output.weight")})
    assert_matches_reference(Model(from_hugging_face.load(folder), len(IDS), device), weights | tables, c)


def test_an_ordinary_layer_decodes_by_four_products_and_one_step_of_attention(device, tensors):
    graph = Model(Checkpoint(CONFIG, tensors), len(IDS), device).graph
    with device.profile() as profile:
        graph.replay()
    products = ["matvec" in event.kernel for event in profile.events if event.operation == "linear"]
    others = [event.operation for event in profile.events if event.operation != "linear"]
    assert (sum(products), others) == (4 * 2 + 1, ["embedding", "KVCache.attend", "KVCache.attend", "argmax"])
