"""Tiny checkpoints with random weights, and the float32 models on the CPU that they hold."""

import re

import gguf
import numpy as np
import tokenizers
import torch
import transformers

WORDS = 96
SIZES = {"vocab_size": WORDS, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 2048, "head_dim": 32}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None, "tie_word_embeddings": False}
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4, "num_experts": 4, "moe_intermediate_size": 32}
_DELTA = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 64}
_DELTA |= {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}
GEMMA_4 = {"global_head_dim": 32, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
GEMMA_4 |= {"vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 32}
_SHARING = {"num_hidden_layers": 4, "layer_types": GEMMA_4["layer_types"] * 2, "num_kv_shared_layers": 2}
STATEFUL = {  # with more to their state than each layer's own keys and values
    "qwen3_5_text": _DELTA | {"rope_parameters": _MROPE},
    "qwen3_5_moe_text": _DELTA | EXPERTS | {"rope_parameters": _MROPE, "shared_expert_intermediate_size": 32},
    "qwen3_next": _DELTA | EXPERTS | {"shared_expert_intermediate_size": 32},
    "lfm2": {"layer_types": ["full_attention", "conv"]},
    "gemma4_text": GEMMA_4 | _SHARING,
}
Q8_0 = gguf.GGMLQuantizationType.Q8_0


def random_model(model_type="llama", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for each in model.parameters():  # the usual start is so small that a mistake in attention would not show
            each.add_(torch.randn_like(each) * 0.1)
    return model


def write_tokenizer(folder):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(WORDS)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


def write_folder(folder, model, **options):
    model.save_pretrained(folder, **options)
    return write_tokenizer(folder)


def write_gguf(path, model, architecture, describe=None, **options):
    """As llama.cpp's converter would, in Q8_0. The model's matrices become the decoded ones."""
    config, writer = model.config, gguf.GGUFWriter(path, architecture, **options)
    writer.add_vocab_size(WORDS)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(SIZES["intermediate_size"])
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    if architecture not in ("gpt2", "bloom"):
        writer.add_key_length(32)
    writer.add_layer_norm_rms_eps(getattr(config, "rms_norm_eps", 1e-5))
    writer.add_layer_norm_eps(1e-5)
    if describe:
        describe(writer)
    code = next(code for code, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(code, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        for stored_name, values in _converted(name, parameter.detach().numpy(), names, architecture):
            if values.ndim == 1 or stored_name.endswith("bias") or "gate_inp" in stored_name:
                writer.add_tensor(stored_name, _reordered(stored_name, values, architecture))
                continue
            blocks = gguf.quantize(np.ascontiguousarray(values), Q8_0)
            values[...] = gguf.dequantize(blocks, Q8_0)
            writer.add_tensor(stored_name, _reordered(stored_name, blocks, architecture), raw_dtype=Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _converted(name, values, names, architecture):
    """The file's tensors, as views of the model's."""
    if found := re.search(r"(\d+)\.mlp\.experts\.(gate_up|down)_proj(_bias)?", name):
        block, kind, bias = found.groups()
        is_oss = architecture == "gpt-oss"
        values = values.swapaxes(1, 2) if is_oss and not bias else values
        halves = (values[:, ::2], values[:, 1::2]) if is_oss else np.split(values, 2, 1)
        parts = {"down": values} if kind == "down" else dict(zip(("gate", "up"), halves, strict=True))
        return [(f"blk.{block}.ffn_{part}_exps.{'bias' if bias else 'weight'}", each) for part, each in parts.items()]
    name = name.removeprefix("transformer.") if architecture == "bloom" else name
    stored_name = names.get_name(name + ".weight" * name.endswith("sinks"), try_suffixes=(".weight", ".bias"))
    if architecture == "gpt2" and ".c_" in name:
        return [(stored_name, values.T)]
    if architecture == "bloom" and "query_key_value" in name:
        return [(stored_name, values)]
    return [(stored_name, values + 1 if architecture.startswith("gemma") and "norm" in name else values)]


def _reordered(name, rows, architecture):
    if architecture == "llama" and re.search(r"attn_[qk]\.", name):  # rope's pairs become neighbours
        return rows.reshape(-1, 2, 16, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
    if architecture == "bloom" and "attn_qkv" in name:  # from head by head to all of q, then k, then v
        return rows.reshape(-1, 3, 32, *rows.shape[1:]).swapaxes(0, 1).reshape(rows.shape)
    return np.ascontiguousarray(rows)


def with_weights_of(loaded, model):
    """The CPU's model, with the decoded weights of ours."""
    model.load_state_dict({name: each.cpu() for name, each in loaded.state_dict().items()})
    return model.float()


def random_ids(*shape):
    return torch.randint(3, WORDS, shape, generator=torch.Generator().manual_seed(shape[-1]))


def assert_same_logits(ours, expected, most_divergence=1e-4):
    ours, expected = (each.detach().cpu().double().log_softmax(-1) for each in (ours, expected))
    assert ours.shape == expected.shape
    assert (expected.exp() * (expected - ours)).sum(-1).max() < most_divergence


@torch.no_grad()
def assert_same_model(ours, cpu, most_divergence=1e-4):
    """Over a prompt, and then the tokens that are recorded, planned, captured and replayed."""
    ids = random_ids(1, 12)
    outputs = [ours(ids[:, :8].to("vk"))]
    for place in range(8, 12):
        outputs.append(ours(ids[:, place : place + 1].to("vk"), cache=outputs[-1].cache))
    assert_same_logits(torch.cat([each.logits for each in outputs], 1), cpu(ids).logits, most_divergence)


def assert_within_rounding(merged, exact):
    """For Q8_0: a step of stochastic rounding, and half a step of encoding."""
    assert (merged.detach().cpu() - exact).abs().max() <= exact.abs().max() * 1.5 / 127
