"""GGUF files with the shapes of popular models and random weights, for timing only. llama.cpp loads them too."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

import vkgemm as vg

SPREAD = 0.02  # of the weights
POOL_VALUES = 2**20  # that are encoded for each format, since encoding a whole model would take minutes
DELTA_KEY_HEADS, DELTA_VALUE_HEADS, DELTA_HEAD_DIM, DELTA_TAPS = 16, 32, 128, 4
LATENT, QUERY_LATENT, LATENT_ROPE = 512, 768, 64  # GLM-4.7-Flash's
FULL_KV_HEADS = 2  # in Gemma 4's layers without a window, whose heads are twice as large


@dataclass(frozen=True)
class Experts:
    count: int
    used: int
    width: int


@dataclass(frozen=True)
class Shapes:
    architecture: str
    layers: int
    width: int
    ffn_width: int  # of the dense feed-forward part, or 0. With latent attention only the first layer has it
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    experts: Experts | None = None
    window: int = 0
    period: int = 1  # the last of so many layers has full attention, where the file must say so
    is_tied: bool = False
    is_mixed: bool = True  # some matrices are finer, as in Q4_K_M
    context: int = 131072
    rope_base: float = 1e6
    has_head: bool = False  # a multi-token one
    says_one_word: bool = False  # token 0, so that drafts can be scripted with no near tie in the way

    def shrunk(self) -> "Shapes":
        """The same kinds of layer, small enough for a CPU driver."""
        experts, period = self.experts and Experts(4, 2, 256), min(self.period, 2)
        head_dim = self.head_dim if self.architecture == "deepseek2" else 64
        tiny = replace(self, layers=2, width=256, ffn_width=min(self.ffn_width, 256), vocabulary=1024)
        return replace(tiny, heads=4, kv_heads=min(self.kv_heads, 2), head_dim=head_dim, experts=experts, period=period)


MODELS = {
    "llama3-8b": Shapes("llama", 32, 4096, 14336, 32, 8, 128, 128256),
    "qwen3-0.6b": Shapes("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, is_tied=True),
    "gemma3-12b": Shapes("gemma3", 48, 3840, 15360, 16, 8, 256, 262144, window=1024, is_tied=True),
    "qwen3-30b-a3b": Shapes("qwen3moe", 48, 2048, 0, 32, 4, 128, 151936, Experts(128, 8, 768)),
    "gpt-oss-20b": Shapes("gpt-oss", 24, 2880, 0, 64, 8, 64, 201088, Experts(32, 4, 2880), window=128),
    "qwen3.5-9b": Shapes("qwen35", 32, 4096, 12288, 16, 4, 256, 248320, period=4),
    "qwen3.5-35b-a3b": Shapes("qwen35moe", 40, 2048, 512, 16, 2, 256, 248320, Experts(256, 8, 512), period=4),
    "gemma4-26b-a4b": Shapes(
        "gemma4", 30, 2816, 2112, 16, 8, 256, 262144, Experts(128, 8, 704), window=1024, period=6, is_tied=True
    ),
    "glm-4.7-flash": Shapes("deepseek2", 47, 2048, 10240, 20, 1, 256, 154880, Experts(64, 4, 1536)),
}


def write_file(path: Path, shapes: Shapes) -> None:
    """The file has its name only once it is whole, so a run that was cut off leaves none to be reused."""
    partial = path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, shapes.architecture)
    _add_keys(writer, shapes)
    _add_words(writer, shapes.vocabulary)
    _Tensors(writer, shapes).add_all()
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(path)


def _is_hybrid(s: Shapes) -> bool:
    return s.architecture.startswith("qwen35")


def _is_full(s: Shapes, layer: int) -> bool:
    return (layer + 1) % s.period == 0 or layer == s.layers


def _heads_of(s: Shapes, layer: int) -> tuple[int, int]:
    """A layer's KV heads, and their size."""
    is_wide = s.architecture == "gemma4" and _is_full(s, layer)
    return (FULL_KV_HEADS, 2 * s.head_dim) if is_wide else (s.kv_heads, s.head_dim)


def _add_keys(writer: gguf.GGUFWriter, s: Shapes) -> None:
    _, head_dim = _heads_of(s, s.layers - 1)
    sizes = {"block_count": s.layers + s.has_head, "context_length": s.context, "embedding_length": s.width}
    sizes |= {"feed_forward_length": s.experts.width if s.experts and not s.ffn_width else s.ffn_width}
    sizes |= {"attention.head_count": s.heads, "attention.key_length": head_dim, "attention.value_length": head_dim}
    if s.has_head:
        sizes["nextn_predict_layers"] = 1
    if s.window:
        sizes["attention.sliding_window"] = s.window
    if s.experts:
        sizes |= {"expert_count": s.experts.count, "expert_used_count": s.experts.used}
        sizes["expert_feed_forward_length"] = s.experts.width
    if s.architecture in ("llama", "gemma4"):
        sizes["rope.dimension_count"] = head_dim
    if _is_hybrid(s):
        sizes |= {"ssm.conv_kernel": DELTA_TAPS, "ssm.state_size": DELTA_HEAD_DIM, "ssm.group_count": DELTA_KEY_HEADS}
        sizes |= {"ssm.time_step_rank": DELTA_VALUE_HEADS, "ssm.inner_size": DELTA_VALUE_HEADS * DELTA_HEAD_DIM}
        sizes |= {"full_attention_interval": s.period, "rope.dimension_count": 64}
        sizes |= {"expert_shared_feed_forward_length": s.ffn_width} if s.experts else {}
        writer.add_rope_dimension_sections([11, 11, 10, 0])
    if s.architecture == "deepseek2":
        sizes |= {"attention.key_length": LATENT + LATENT_ROPE, "attention.value_length": LATENT}
        sizes |= {"attention.key_length_mla": head_dim, "attention.value_length_mla": head_dim}
        sizes |= {"attention.kv_lora_rank": LATENT, "attention.q_lora_rank": QUERY_LATENT}
        sizes |= {"rope.dimension_count": LATENT_ROPE, "leading_dense_block_count": 1, "expert_shared_count": 1}
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
        writer.add_expert_weights_scale(1.8)
        writer.add_expert_weights_norm(True)
    if s.architecture == "gemma4":
        local = "attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"
        sizes |= dict.fromkeys(local, s.head_dim) | {"embedding_length_per_layer_input": 0}
        writer.add_head_count_kv([_heads_of(s, layer)[0] for layer in range(s.layers)])
        writer.add_sliding_window_pattern([not _is_full(s, layer) for layer in range(s.layers)])
        writer.add_rope_freq_base_swa(1e4)
        writer.add_final_logit_softcapping(30.0)
    else:
        writer.add_head_count_kv(s.kv_heads)
    for key, size in sizes.items():
        writer.add_uint32(f"{s.architecture}.{key}", size)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(s.rope_base)


def _add_words(writer: gguf.GGUFWriter, count: int) -> None:
    """A SentencePiece vocabulary of "w0", "w1" and so on. Its last token ends an answer."""
    kinds = gguf.TokenType
    rest = {"▁": kinds.NORMAL, "▁w": kinds.NORMAL} | {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
    rest |= {"<unk>": kinds.UNKNOWN, "<s>": kinds.CONTROL, "</s>": kinds.CONTROL}
    words = {f"▁w{i}": kinds.NORMAL for i in range(count - len(rest))} | rest
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(words))
    writer.add_token_types(list(words.values()))
    writer.add_token_scores([0.0] * count)
    writer.add_add_bos_token(False)
    writer.add_unk_token_id(count - 3)
    writer.add_bos_token_id(count - 2)
    writer.add_eos_token_id(count - 1)


class _Tensors:
    def __init__(self, writer: gguf.GGUFWriter, shapes: Shapes) -> None:
        self._writer, self._shapes, self._rng = writer, shapes, np.random.default_rng(0)
        self._is_oss, self._is_gemma_4 = shapes.architecture == "gpt-oss", shapes.architecture == "gemma4"
        self._pools: dict[str, NDArray[np.uint8]] = {}
        self._drawn: dict[tuple[str, tuple[int, ...]], NDArray[np.uint8]] = {}

    def add_all(self) -> None:
        s = self._shapes
        self._matrix("token_embd", s.vocabulary, s.width, is_fine=s.is_tied)
        self._writer.add_tensor("output_norm.weight", np.full(s.width, not s.says_one_word, np.float32))
        if not s.is_tied:
            self._matrix("output", s.vocabulary, s.width, is_fine=True)
        if self._is_gemma_4:  # a full layer turns only the first quarter of its pairs
            turns = np.arange(s.head_dim) < s.head_dim // 4
            self._writer.add_tensor("rope_freqs.weight", np.where(turns, 1, 1e30).astype(np.float32))
        if s.has_head:
            self._matrix(f"blk.{s.layers}.nextn.eh_proj", s.width, 2 * s.width)
            for name in ("enorm", "hnorm", "shared_head_norm"):
                self._ones(f"blk.{s.layers}.nextn.{name}.weight", s.width)
        for layer in range(s.layers + s.has_head):
            # Q4_K_M favours the first and last eighths of the layers, and every third between them.
            is_outer = not s.layers // 8 <= layer < 7 * s.layers // 8
            is_fine, block = s.is_mixed and (is_outer or (layer - s.layers // 8) % 3 == 2), f"blk.{layer}."
            self._norms(block)
            if s.architecture == "deepseek2":
                self._latent_layer(block, s.experts if layer else None, is_fine)
                continue
            if _is_hybrid(s) and not _is_full(s, layer):
                self._delta_rule(block, is_fine)
            else:
                self._attention(block, layer, is_fine)
            if s.ffn_width:
                self._feed_forward(block, "_shexp" if s.experts and _is_hybrid(s) else "", s.ffn_width, is_fine)
            if s.experts:
                self._experts(block, s.experts, is_fine)

    def _norms(self, block: str) -> None:
        s = self._shapes
        names = ["attn_norm", "post_attention_norm" if _is_hybrid(s) or self._is_oss else "ffn_norm"]
        if s.architecture.startswith("gemma"):
            names += ["post_attention_norm", "post_ffw_norm"]
        if self._is_gemma_4:
            names += ["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"]
            self._ones(f"{block}layer_output_scale.weight", 1)
        for name in names:
            self._ones(f"{block}{name}.weight", s.width)

    def _attention(self, block: str, layer: int, is_fine: bool) -> None:
        s = self._shapes
        kv_heads, head_dim = _heads_of(s, layer)
        self._matrix(f"{block}attn_q", s.heads * head_dim * (2 if _is_hybrid(s) else 1), s.width)  # with its gate
        self._matrix(f"{block}attn_k", kv_heads * head_dim, s.width)
        if not (self._is_gemma_4 and _is_full(s, layer)):  # whose keys are its values too
            self._matrix(f"{block}attn_v", kv_heads * head_dim, s.width, is_fine=is_fine)
        self._matrix(f"{block}attn_output", s.width, s.heads * head_dim)
        if self._is_oss:
            self._noise(f"{block}attn_sinks.weight", s.heads)
        elif s.architecture != "llama":
            self._ones(f"{block}attn_q_norm.weight", head_dim)
            self._ones(f"{block}attn_k_norm.weight", head_dim)

    def _latent_layer(self, block: str, experts: Experts | None, is_fine: bool) -> None:
        s = self._shapes
        self._matrix(f"{block}attn_q_a", QUERY_LATENT, s.width)
        self._ones(f"{block}attn_q_a_norm.weight", QUERY_LATENT)
        self._matrix(f"{block}attn_q_b", s.heads * s.head_dim, QUERY_LATENT)
        self._matrix(f"{block}attn_kv_a_mqa", LATENT + LATENT_ROPE, s.width)
        self._ones(f"{block}attn_kv_a_norm.weight", LATENT)
        self._matrix(f"{block}attn_k_b", s.heads, LATENT, s.head_dim - LATENT_ROPE)
        self._matrix(f"{block}attn_v_b", s.heads, s.head_dim, LATENT)
        self._matrix(f"{block}attn_output", s.width, s.heads * s.head_dim)
        if experts:
            self._feed_forward(block, "_shexp", experts.width, is_fine)
            self._experts(block, experts, is_fine)
            self._noise(f"{block}exp_probs_b.bias", experts.count)
        else:
            self._feed_forward(block, "", s.ffn_width, is_fine)

    def _delta_rule(self, block: str, is_fine: bool) -> None:
        width, values = self._shapes.width, DELTA_VALUE_HEADS * DELTA_HEAD_DIM
        channels = 2 * DELTA_KEY_HEADS * DELTA_HEAD_DIM + values
        self._matrix(f"{block}attn_qkv", channels, width, is_fine=is_fine)
        for name, rows in ("attn_gate", values), ("ssm_alpha", DELTA_VALUE_HEADS), ("ssm_beta", DELTA_VALUE_HEADS):
            self._matrix(block + name, rows, width)
        self._matrix(f"{block}ssm_out", width, values)
        self._ones(f"{block}ssm_norm.weight", DELTA_HEAD_DIM)
        self._noise(f"{block}ssm_conv1d.weight", channels, DELTA_TAPS)
        self._noise(f"{block}ssm_dt.bias", DELTA_VALUE_HEADS)
        self._writer.add_tensor(f"{block}ssm_a", self._rng.uniform(-2, -0.1, DELTA_VALUE_HEADS).astype(np.float32))

    def _feed_forward(self, block: str, suffix: str, inner: int, is_fine: bool, *stack: int) -> None:
        width = self._shapes.width
        if stack and self._is_gemma_4:
            self._matrix(f"{block}ffn_gate_up{suffix}", *stack, 2 * inner, width)
        else:
            self._matrix(f"{block}ffn_gate{suffix}", *stack, inner, width)
            self._matrix(f"{block}ffn_up{suffix}", *stack, inner, width)
        self._matrix(f"{block}ffn_down{suffix}", *stack, width, inner, is_fine=is_fine)

    def _experts(self, block: str, experts: Experts, is_fine: bool) -> None:
        s = self._shapes
        self._feed_forward(block, "_exps", experts.width, is_fine, experts.count)
        self._noise(f"{block}ffn_gate_inp.weight", experts.count, s.width)
        if self._is_oss:
            self._noise(f"{block}ffn_gate_inp.bias", experts.count)
        if _is_hybrid(s):
            self._noise(f"{block}ffn_gate_inp_shexp.weight", s.width)
        if self._is_gemma_4:
            self._ones(f"{block}ffn_gate_inp.scale", s.width)
            self._ones(f"{block}ffn_down_exps.scale", experts.count)

    def _matrix(self, name: str, *shape: int, is_fine: bool = False) -> None:
        if self._is_oss:
            format = "MXFP4" if len(shape) == 3 else "Q8_0"
        elif shape[-1] % 256:  # what llama.cpp gives rows that do not fill its larger blocks
            format = "Q8_0" if is_fine else "Q5_0"
        else:
            format = "Q6_K" if is_fine else "Q4_K"
        blocks = self._blocks(format, shape)
        self._writer.add_tensor(f"{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType[format])
        if self._is_oss and name.startswith("blk."):
            self._noise(f"{name}.bias", *shape[:-1])

    def _blocks(self, format: str, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        """Blocks from the pool, in a random order, since rows that repeat would make the logits tie."""
        values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]
        if format not in self._pools:
            weights = self._rng.standard_normal((POOL_VALUES // 256, 256), np.float32) * SPREAD
            self._pools[format] = vg.quantize(weights, format).blocks.reshape(-1, size)
        if (format, shape) not in self._drawn:
            picks = self._rng.integers(POOL_VALUES // values, size=math.prod(shape) // values)
            self._drawn[format, shape] = self._pools[format].take(picks, axis=0).reshape(*shape[:-1], -1)
        return self._drawn[format, shape]

    def _noise(self, name: str, *shape: int) -> None:
        self._writer.add_tensor(name, self._rng.standard_normal(shape, np.float32) * SPREAD)

    def _ones(self, name: str, size: int) -> None:
        self._writer.add_tensor(name, np.ones(size, np.float32))
