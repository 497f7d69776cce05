"""The model on the device: its forward pass, and greedy decoding through one captured graph."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

import vkgemm as vg
from examples.llama.checkpoint import Checkpoint, Tensor

CHUNK = 512  # tokens of a prompt in one pass, which bounds the memory for activations
# Float16 moves a score by about 4e-4 of its size. Qwen2's biases alone make scores in the thousands.
MOST_FLOAT16_SCORE = 32

Dtype = type[np.float16] | type[np.float32]


class Joined:
    """Products of one normalized input, side by side in one result. Neighbours of one format share a dispatch."""

    def __init__(self, checkpoint: Checkpoint, names: Sequence[str], device: vg.Device) -> None:
        tensors = checkpoint.tensors

        def storage(name: str) -> str:
            w = tensors[f"{name}.weight"]
            return w.format if isinstance(w, vg.Quantized) else w.dtype.name

        def join(run: list[str]) -> Iterator[tuple[list[str], Tensor]]:
            try:
                yield run, vg.concatenate([tensors[f"{name}.weight"] for name in run])
            except ValueError:  # GPTQ's act-order can give each its own order of columns
                yield from (([name], tensors[f"{name}.weight"]) for name in run)

        self.parts: list[tuple[vg.Array, vg.Array | None, slice]] = []
        start = 0
        for run, joined in (part for _, group in groupby(names, storage) for part in join(list(group))):
            w = vg.asarray(joined, device=device)
            biases = [tensors[f"{name}.bias"] for name in run if f"{name}.bias" in tensors]
            bias = vg.asarray(vg.concatenate(biases), device=device) if biases else None
            self.parts.append((w, bias, slice(start, start + len(w))))
            start += len(w)

    def __call__(self, x: vg.Array, norm: vg.Array, eps: float, out: vg.Array) -> None:
        for w, bias, columns in self.parts:
            vg.linear(x, w, bias, norm=norm, norm_eps=eps, out=out[:, columns])


class Layer:
    """One layer's weights and cache."""

    def __init__(
        self, checkpoint: Checkpoint, index: int, context: int, device: vg.Device, dtype: Dtype = np.float16
    ) -> None:
        c, tensors, prefix = checkpoint.config, checkpoint.tensors, f"blk.{index}."
        self.attn_norm, self.attn_output, self.ffn_norm, self.ffn_down = (
            vg.asarray(tensors[f"{prefix}{name}.weight"], device=device)
            for name in ("attn_norm", "attn_output", "ffn_norm", "ffn_down")
        )
        self.qkv = Joined(checkpoint, [f"{prefix}attn_{part}" for part in "qkv"], device)
        self.gate_up = Joined(checkpoint, [f"{prefix}ffn_gate", f"{prefix}ffn_up"], device)
        self.qk_norm = None
        if f"{prefix}attn_q_norm.weight" in tensors:  # Qwen3. With a row for each head, one call does q and k.
            rows = np.stack([np.asarray(tensors[f"{prefix}attn_{part}_norm.weight"]) for part in "qk"])
            self.qk_norm = vg.asarray(rows.repeat([c.heads, c.kv_heads], axis=0)[:, None], device=device)
        # Those of attention. Its cache rounds the keys anyway, unless `set_dtype` widens it.
        self.options: dict[str, Any] = {"scale": c.rope_gain**2 / c.head_dim**0.5, "qk_precision": "float16"}
        if c.window and c.window < context and index not in c.full_layers:
            self.options["window"] = (c.window - 1, 0)
        q, k = (
            np.linalg.norm(np.reshape(tensors.get(name, np.zeros(c.head_dim)), (-1, c.head_dim)), axis=1).max()
            for name in (f"{prefix}attn_q.bias", f"{prefix}attn_k.bias")
        )
        self._cache_shape, self._device = (1, c.kv_heads, context, c.head_dim), device
        self.set_dtype(np.float32 if q * k * self.options["scale"] > MOST_FLOAT16_SCORE else dtype)

    def set_dtype(self, dtype: Dtype) -> None:
        """Of the activations and the cache, which starts empty."""
        self.dtype, format = dtype, "f32" if dtype is np.float32 else "f16"
        self.cache = vg.KVCache(*self._cache_shape, k_format=format, v_format=format, device=self._device)
        if dtype is np.float32:
            self.options["path"] = "plain"  # the others round q and k to float16


class Activations:
    """The buffers of one pass, which all layers of one dtype share, and the views of them that the operations take."""

    def __init__(self, model: "Model", tokens: int, dtype: Dtype = np.float16) -> None:
        c = model.config

        def buffer(width: int) -> vg.Array:
            return vg.empty((tokens, width), dtype, device=model.device)

        def by_head(x: vg.Array) -> vg.Array:
            return x.reshape(1, tokens, -1, c.head_dim).transpose(0, 2, 1, 3)

        self.qkv = buffer((c.heads + 2 * c.kv_heads) * c.head_dim)
        heads = by_head(self.qkv)
        self.qk, self.v = heads[:, : -c.kv_heads], heads[:, -c.kv_heads :]
        self.q, self.k = self.qk[:, : c.heads], self.qk[:, c.heads :]
        self.attended = buffer(c.heads * c.head_dim)
        self.attended_heads = by_head(self.attended)
        self.gate_up = buffer(2 * c.ffn_width)
        self.gate, self.up = self.gate_up[:, : c.ffn_width], self.gate_up[:, c.ffn_width :]


class Model:
    """One sequence of up to `context` tokens. `logits` and `token`, their argmax, predict what follows it.

    `dtype` is that of the activations and the cache. Where float16 overflows, the logits are NaN.
    """

    def __init__(
        self, checkpoint: Checkpoint, context: int, device: vg.Device | None = None, dtype: Dtype = np.float16
    ) -> None:
        self.config, self.context, self.length = checkpoint.config, context, 0
        self.device = device = device or vg.default_device()

        def upload(name: str) -> vg.Array:
            return vg.asarray(checkpoint.tensors[f"{name}.weight"], device=device)

        self.table, self.output_norm = upload("token_embd"), upload("output_norm")
        self.output = upload("output") if "output.weight" in checkpoint.tensors else self.table
        self.rope_factors = upload("rope_freqs") if "rope_freqs.weight" in checkpoint.tensors else None
        self.layers = [Layer(checkpoint, i, context, device, dtype) for i in range(self.config.layers)]
        self.logits = vg.zeros((1, checkpoint.vocabulary), device=device)
        self.token = vg.zeros((1,), np.int32, device=device)

    def run_layer(self, layer: Layer, x: vg.Array, positions: vg.Array | None, a: Activations) -> None:
        """Add one layer to x in place. x is float32, because real residuals come close to float16's limit."""
        c, cache = self.config, layer.cache
        layer.qkv(x, layer.attn_norm, c.eps, out=a.qkv)
        if layer.qk_norm is not None:
            vg.rms_norm(a.qk, layer.qk_norm, c.eps, out=a.qk)
        rope: dict[str, Any] = {"base": c.rope_base, "style": c.rope_style, "factors": self.rope_factors}
        cache_rope = {f"rope_{name}": value for name, value in rope.items()}
        options = {"out": a.attended_heads, **layer.options}
        if c.head_dim % 16:  # which the cache cannot turn in every style
            vg.rope(a.qk, cache.lengths if positions is None else positions, **rope, out=a.qk)
            cache.attend(a.q, a.k, a.v, **options)
        elif positions is None:
            cache.attend(a.q, a.k, a.v, **cache_rope, **options)
        else:
            q = vg.rope(a.q, positions, **rope)
            cache.append(a.k, a.v, **cache_rope)
            vg.attention(q, cache.k, cache.v, kv_lengths=cache.lengths, causal=True, **options)
        vg.linear(a.attended, layer.attn_output, residual=x, out=x)

        layer.gate_up(x, layer.ffn_norm, c.eps, out=a.gate_up)
        vg.linear(a.up, layer.ffn_down, gate=a.gate, residual=x, out=x)

    def forward(self, ids: vg.Array, positions: vg.Array | None = None) -> vg.Array:
        """The residual stream `[tokens, width]` after the last layer. With no positions, the caches count them."""
        x: vg.Array = vg.embedding(self.table, ids, out_dtype=np.float32)
        activations = {dtype: Activations(self, len(ids), dtype) for dtype in {layer.dtype for layer in self.layers}}
        for layer in self.layers:
            self.run_layer(layer, x, positions, activations[layer.dtype])
        return x

    def head(self, x: vg.Array, out: vg.Array) -> None:
        vg.linear(x, self.output, norm=self.output_norm, norm_eps=self.config.eps, out=out)

    def predict(self, last: vg.Array) -> None:
        self.head(last, self.logits)
        vg.argmax(self.logits, out=self.token)

    def prefill(self, ids: Sequence[int], all_logits: vg.Array | None = None) -> None:
        """Append `ids` to the sequence. `all_logits`, `[len(ids), vocabulary]`, gets the logits after each of them."""
        if len(ids) == 0:
            raise ValueError("the prompt has no tokens")
        if min(ids) < 0 or max(ids) >= len(self.table):
            raise ValueError(f"token ids must be below the model's {len(self.table)}; is the tokenizer its own?")
        positions = vg.asarray(self._advance(len(ids)) + np.arange(len(ids)), device=self.device)
        tokens = vg.asarray(ids, device=self.device)
        for start in range(0, len(ids), CHUNK):
            chunk = slice(start, start + CHUNK)
            x = self.forward(tokens[chunk], positions[chunk])
            if all_logits is not None:
                self.head(x, all_logits[chunk])
        self.predict(x[-1:])

    @property
    def graph(self) -> vg.Graph:
        """A whole decode step, from `token` to the next `token`, with nothing from the host."""
        return self._capturing.result()

    @cached_property
    def _capturing(self) -> Future[vg.Graph]:
        """A capture waits for the best kernels to compile, so it has a thread of its own."""

        def capture() -> vg.Graph:
            with self.device.capture() as graph:
                self.predict(self.forward(self.token))
            return graph

        return ThreadPoolExecutor(1).submit(capture)

    def step(self) -> None:
        """Append `token` to the sequence. To sample, write another token there first."""
        position = self._advance(1)
        if self.device.repeatable or self._capturing.done():
            self.graph.replay()
        else:  # as a prompt of one token, whose kernels are ready
            self.predict(self.forward(self.token, vg.asarray([position], device=self.device)))

    def generate(self, ids: Sequence[int]) -> Iterator[int]:
        """The likeliest token after `ids`, and after that, until the context is full."""
        sequence = list(ids)
        self.prefill(ids)
        while True:
            token = int(self.token.numpy()[0])
            # An overflow makes every logit NaN, and argmax then gives the first, so only 0 needs a second look.
            if token == 0 and not np.isfinite(self.logits.numpy()).all():
                self._repeat_in_float32(sequence)
                continue
            yield token
            if self.length == self.context:
                return
            sequence.append(token)
            self.step()

    def _repeat_in_float32(self, sequence: list[int]) -> None:
        """Models that were trained in bfloat16 can pass float16's 65,504."""
        if all(layer.dtype is np.float32 for layer in self.layers):
            raise ValueError("the logits are not finite even in float32, so the model's weights are damaged")
        if len(sequence) != self.length:
            raise ValueError("the activations pass float16's 65,504; make the Model with dtype=np.float32")
        if capturing := vars(self).pop("_capturing", None):
            capturing.result()  # its thread reads the layers
        for layer in self.layers:
            layer.set_dtype(np.float32)
        self.length = 0
        self.prefill(sequence)

    def reset(self) -> None:
        self.length = 0
        for layer in self.layers:
            layer.cache.reset()

    def _advance(self, tokens: int) -> int:
        """Count these tokens in, and give the position of the first."""
        if self.length + tokens > self.context:
            raise ValueError(f"{self.length + tokens} tokens do not fit a context of {self.context}")
        self.length += tokens
        return self.length - tokens
