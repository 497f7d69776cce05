"""The Llama example on tiny generated models. The reference takes the test's weights and sizes, not a loader's."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import vkgemm as vg
from bench import model as model_bench
from bench.model_accuracy import decode_logits, prefill_logits
from bench.model_reference import kl_divergence, reference_logits
from examples.llama import cli, from_gguf, from_hugging_face, text
from examples.llama import model as model_module
from examples.llama.checkpoint import Checkpoint, Config
from examples.llama.model import Model
from tests.support.paths import ROOT

CONFIG = Config(2, 64, 96, heads=4, kv_heads=2, head_dim=32, context=48, eps=1e-4, rope_base=500.0, rope_style="neox")
TOKENS = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "hi", "12", "<s>", "<|im_end|>"]
BOS, EOS = len(TOKENS) - 2, len(TOKENS) - 1
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role[0] + m.content + eos_token }}{% endfor %}"
IDS = np.random.default_rng(1).integers(0, len(TOKENS), 24).tolist()
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
HUGGING_FACE_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    r"^output\.": "lm_head.",
    "blk": "model.layers",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_([qk])_norm": r"self_attn.\1_norm",
    "attn_(q|k|v|o)(utput)?": r"self_attn.\1_proj",
    "ffn_(gate|up|down)": r"mlp.\1_proj",
}


def random_weights(architecture, tied=False, c=CONFIG):
    """Under GGUF's names but in Hugging Face's row order, and exact in bfloat16."""
    rng = np.random.default_rng(0)
    q, kv = c.heads * c.head_dim, c.kv_heads * c.head_dim
    layer = {"attn_q": (q, c.width), "attn_k": (kv, c.width), "attn_v": (kv, c.width), "attn_output": (c.width, q)}
    layer |= {"ffn_gate": (c.ffn_width, c.width), "ffn_up": (c.ffn_width, c.width), "ffn_down": (c.width, c.ffn_width)}
    layer |= {"attn_norm": (c.width,), "ffn_norm": (c.width,)}
    if architecture == "qwen3":
        layer |= {"attn_q_norm": (c.head_dim,), "attn_k_norm": (c.head_dim,)}
    shapes = {f"blk.{i}.{name}": shape for i in range(c.layers) for name, shape in layer.items()}
    shapes |= {"token_embd": (len(TOKENS), c.width), "output_norm": (c.width,)}
    if not tied:
        shapes["output"] = shapes["token_embd"]
    weights = {}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = rng.normal(0, 0.2, shape) if len(shape) == 2 else rng.uniform(0.5, 1.5, shape)
        if architecture == "qwen2" and name.endswith(("_q", "_k", "_v")):
            weights[f"{name}.bias"] = rng.normal(0, 1, shape[0])
    return {name: w.astype(ml_dtypes.bfloat16).astype(np.float32) for name, w in weights.items()}


def encoded(weights, format_of):
    return {name: vg.quantize(w, format_of(name)) if w.ndim == 2 else w for name, w in weights.items()}


def write_gguf(path, tensors, architecture="llama", c=CONFIG, **keys):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(c.layers)
    writer.add_context_length(c.context)
    writer.add_embedding_length(c.width)
    writer.add_feed_forward_length(c.ffn_width)
    writer.add_head_count(c.heads)
    writer.add_head_count_kv(c.kv_heads)
    writer.add_layer_norm_rms_eps(c.eps)
    writer.add_rope_freq_base(c.rope_base)
    writer.add_key_length(c.head_dim)
    writer.add_token_list(TOKENS)
    writer.add_token_merges(["h i", "1 2"])
    writer.add_token_types([gguf.TokenType.NORMAL] * BOS + [gguf.TokenType.CONTROL] * 2)
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(EOS)
    writer.add_chat_template(TEMPLATE)
    for key, value in {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "llama-bpe", **keys}.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, w in tensors.items():
        if not isinstance(w, vg.Quantized):
            writer.add_tensor(name, w)
            continue
        rows = w.blocks
        if architecture == "llama" and name.endswith(("attn_q.weight", "attn_k.weight")):  # as llama.cpp's converter
            rows = rows.reshape(-1, 2, c.head_dim // 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)
        writer.add_tensor(name, rows, raw_dtype=gguf.GGMLQuantizationType[w.format])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_folder(folder, weights, architecture, shards=1, c=CONFIG, **changes):
    renamed = {}
    for name, w in weights.items():
        for pattern, replacement in HUGGING_FACE_NAMES.items():
            name = re.sub(pattern, replacement, name)
        renamed[name] = w.astype(ml_dtypes.bfloat16)
    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)] if shards > 1 else []
    homes = {name: files[i % shards] if files else "model.safetensors" for i, name in enumerate(renamed)}
    for file in set(homes.values()):
        save_file({name: w for name, w in renamed.items() if homes[name] == file}, folder / file)
    if files:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    settings = {
        "model_type": architecture,
        "vocab_size": len(TOKENS),
        "num_hidden_layers": c.layers,
        "hidden_size": c.width,
        "intermediate_size": c.ffn_width,
        "num_attention_heads": c.heads,
        "num_key_value_heads": c.kv_heads,
        "head_dim": c.head_dim,
        "max_position_embeddings": c.context,
        "rms_norm_eps": c.eps,
        "rope_theta": c.rope_base,
        "tie_word_embeddings": "output.weight" not in weights,
    }
    (folder / "config.json").write_text(json.dumps(settings | changes))
    return str(folder)


def assert_matches_reference(model, tensors, c=CONFIG):
    expected = reference_logits(Checkpoint(c, tensors), IDS)
    assert kl_divergence(expected, np.roll(expected, 1, axis=0)).mean() > 0.5, "the model is too flat to show a fault"
    assert kl_divergence(expected, prefill_logits(model, IDS)).mean() < 1e-3
    assert kl_divergence(expected[-1:], model.logits.numpy()).mean() < 1e-3
    assert kl_divergence(expected[12:], decode_logits(model, IDS, 12)).mean() < 1e-3


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    """IDS then takes two passes, and the tests share their pipelines, which take most of the time."""
    monkeypatch.setattr(model_module, "CHUNK", 12)


@pytest.fixture(scope="module")
def tensors():
    return encoded(random_weights("llama"), lambda name: "Q8_0")


@pytest.fixture(scope="module")
def file(tmp_path_factory, tensors):
    return write_gguf(tmp_path_factory.mktemp("llama") / "tiny.gguf", tensors)


@pytest.fixture(scope="module")
def codec(file):
    return text.from_gguf(vg.load_gguf(file).metadata)


def test_gguf_llama_with_mixed_formats(device, tmp_path):
    tensors = encoded(
        random_weights("llama"), lambda name: "Q4_0" if "1.attn_v" in name or "1.ffn_up" in name else "Q8_0"
    )
    tensors["rope_freqs.weight"] = np.linspace(1, 8, CONFIG.head_dim // 2, dtype=np.float32)
    model = Model(from_gguf.load(write_gguf(tmp_path / "m.gguf", tensors)), len(IDS), device)
    assert [(len(layer.qkv.parts), len(layer.gate_up.parts)) for layer in model.layers] == [(1, 1), (2, 2)]
    assert_matches_reference(model, tensors)


@pytest.mark.parametrize(("architecture", "tied", "shards"), [("qwen2", False, 2), ("qwen3", True, 1)])
def test_hugging_face_qwen(device, tmp_path, architecture, tied, shards):
    weights = random_weights(architecture, tied)
    model = Model(from_hugging_face.load(write_folder(tmp_path, weights, architecture, shards)), len(IDS), device)
    assert (model.output is model.table) == tied
    assert_matches_reference(model, encoded(weights, lambda name: "Q8_0"))


def test_qwen_gguf_keeps_its_row_order(tmp_path):
    tensors = encoded(random_weights("qwen3"), lambda name: "Q8_0")
    checkpoint = from_gguf.load(write_gguf(tmp_path / "m.gguf", tensors, "qwen3"))
    assert replace(checkpoint.config, eps=CONFIG.eps) == CONFIG


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_llama_3_rope_scaling(tmp_path, key):
    folder = write_folder(tmp_path, random_weights("llama"), "llama", **{key: LLAMA_3_ROPE})
    wavelengths = 2 * np.pi * CONFIG.rope_base ** (np.arange(16) / 16)
    blends = [(32 / length - 1) / (4 - 1) for length in wavelengths]
    expected = [1 if blend > 1 else 8 if blend < 0 else 1 / ((1 - blend) / 8 + blend) for blend in blends]
    assert len(set(expected)) > 3
    np.testing.assert_allclose(from_hugging_face.load(folder).tensors["rope_freqs.weight"], expected, rtol=1e-6)


def test_rows_that_do_not_fill_blocks_fall_back(tmp_path):
    tensors = from_hugging_face.load(write_folder(tmp_path, random_weights("llama"), "llama"), "Q4_K").tensors
    assert [tensors[f"{name}.weight"].format for name in ("blk.0.ffn_up", "output")] == ["Q5_0", "Q8_0"]


@pytest.mark.parametrize("waits_for_its_graph", [True, False])
def test_generation_feeds_itself_until_the_context_is_full(device, file, tensors, monkeypatch, waits_for_its_graph):
    monkeypatch.setattr(vg.Device, "repeatable", waits_for_its_graph)
    model = Model(from_gguf.load(file), 20, device)
    answer = list(model.generate(IDS[:12]))
    assert len(answer) == 9
    expected = reference_logits(Checkpoint(CONFIG, tensors), IDS[:12] + answer[:-1])[11:]
    np.testing.assert_allclose(expected[np.arange(9), answer], expected.max(axis=1), atol=0.05)
    with pytest.raises(ValueError, match="21 tokens do not fit a context of 20"):
        model.step()
    with pytest.raises(ValueError, match="is the tokenizer its own"):
        model.prefill([len(TOKENS)])


def test_gguf_vocabulary_and_template(codec):
    def tokens(*args, **kwargs):
        return [TOKENS[id] for id in codec.encode(*args, **kwargs)]

    assert tokens("hi 12", system="x") == ["<s>", "s", "x", "<|im_end|>", "u", "hi", "Ġ", "12", "<|im_end|>"]
    assert tokens("0012", raw=True) == ["<s>", "0", "0", "1", "2"]  # Llama 3 cuts digits in threes
    assert codec.stop_ids == {EOS}


def test_streaming_gives_whole_characters(codec):
    message = "é日🙂 hi 🙂"
    assert [piece for piece in codec.stream(codec.encode(message, raw=True)) if piece][:3] == ["é", "日", "🙂"]
    assert "".join(codec.stream(codec.encode(message, raw=True))) == message


def test_streaming_keeps_sentencepiece_spaces_and_bytes(codec):
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁a": 256}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    ids = [256, 256, *"日本語日本".encode(), 256]
    assert "".join(replace(codec, tokenizer=tokenizer).stream(ids)) == "a a日本語日本 a"


def test_templates_are_sandboxed(codec):
    with pytest.raises(ValueError, match=r"chat template failed.*unsafe"):
        replace(codec, template="{{ messages.__class__.__name__ }}").encode("hi")


def test_command_line(device, file, codec):
    command = [sys.executable, "-m", "examples.llama", "hi", "--model", file, "--max-tokens", "20"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stderr
    prompt = codec.encode("hi")
    answer = list(Model(from_gguf.load(file), len(prompt) + 20, device).generate(prompt))[:20]
    assert done.stdout.decode().replace(os.linesep, "\n") == text.printable(codec.tokenizer.decode(answer)) + "\n"
    assert re.search(rb"prompt: 4 tokens .* 20 tokens, [\d.]+ tokens/s; stopped at --max-tokens", done.stderr)


def test_command_line_on_a_folder(device, tmp_path, codec, capsys):
    folder = write_folder(tmp_path, random_weights("llama"), "llama")
    codec.tokenizer.save(str(tmp_path / "tokenizer.json"))
    bos = {"__type": "AddedToken", "content": "<s>"}
    settings = {"chat_template": TEMPLATE, "bos_token": bos, "eos_token": "<|im_end|>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert cli.main(["hi", "--model", folder, "--context", "6"]) == 0
    assert re.search("prompt: 4 tokens .* answer: 3 tokens.*; the context is full", capsys.readouterr().err)


def test_an_answer_cannot_drive_the_terminal_and_ends_at_a_stop_token(device, file, codec, capsys, monkeypatch):
    def generate(model, ids):
        for token in [*codec.encode("a\x1b[2J\r\x9b\tb\n", raw=True), EOS, TOKENS.index("hi")]:
            model.token.copy_from([token])
            yield token

    monkeypatch.setattr(Model, "generate", generate)
    assert cli.main(["hi", "--model", str(file)]) == 0
    out, err = capsys.readouterr()
    assert out == "a[2J\tb\n\n"
    assert err.endswith("tokens/s]\n")


def refusal(capsys, model, *options, prompt="hi"):
    assert cli.main([prompt, "--model", str(model), *options]) == 1
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma"}, "architecture 'gemma' is not supported"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope scaling 'dynamic' is not supported"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "low_freq_factor"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"num_key_value_heads": 0}, "num_key_value_heads must be a positive integer"),
        ({"num_hidden_layers": 3}, "lacks the tensor blk.2."),
        ({"num_hidden_layers": 1}, "cannot use: blk.1."),
        ({"intermediate_size": 128}, "has shape (96, 64)"),
        ({}, "no usable tokenizer.json"),
    ],
)
def test_refused_folders(tmp_path, capsys, changes, message):
    assert message in refusal(capsys, write_folder(tmp_path, random_weights("llama"), "llama", **changes))


def test_missing_and_damaged_shards(tmp_path, capsys):
    write_folder(tmp_path, random_weights("llama"), "llama", shards=2)
    shard = tmp_path / "model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-100])
    assert re.search(f"{shard.name}.*cut off", refusal(capsys, tmp_path))
    shard.unlink()
    assert shard.name in refusal(capsys, tmp_path)


def test_refused_files_and_prompts(tmp_path, file, tensors, capsys):
    def written(name, more=None, **strings):
        return write_gguf(tmp_path / f"{name}.gguf", tensors | (more or {}), **strings)

    tables = {f"rope_factors_{name}.weight": np.full(16, n, np.float32) for n, name in enumerate(("short", "long"), 1)}
    assert "'longrope' is not" in refusal(capsys, written("a", tables, **{"llama.rope.scaling.type": "longrope"}))
    assert "--tokenizer" in refusal(capsys, written("b", **{"tokenizer.ggml.pre": "new"}))
    assert "cannot use: [2Jx" in refusal(capsys, written("c", {"\x1b[2Jx": np.ones(4, np.float32)}))
    assert "missing.gguf" in refusal(capsys, tmp_path / "missing.gguf")
    assert "neither a folder nor" in refusal(capsys, tmp_path / "missing")
    assert "keeps its own formats" in refusal(capsys, file, "--format", "q4_0")
    assert "do not fit the context of 48" in refusal(capsys, file, prompt="x" * 48)


def test_the_benchmark_writes_a_model_that_loads(tmp_path):
    model_bench.write_model(tmp_path / "m.gguf", model_bench.SMALL, 512)
    checkpoint = from_gguf.load(tmp_path / "m.gguf")
    assert replace(checkpoint.config, eps=1e-5) == model_bench.SMALL
    assert [checkpoint.tensors[f"{name}.weight"].format for name in ("blk.1.ffn_down", "output")] == ["Q4_K", "Q6_K"]
