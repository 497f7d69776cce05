"""A Llama-family model in float32 NumPy, written to be plainly right, and the divergence of logits from it."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import vkgemm as vg
from examples.llama.checkpoint import Checkpoint

Floats = NDArray[Any]


def reference_logits(checkpoint: Checkpoint, ids: list[int]) -> Floats:
    """`[tokens, vocabulary]`, on the decoded weights, in one pass with no cache."""
    c, tensors, tokens = checkpoint.config, checkpoint.tensors, len(ids)

    def weight(name: str) -> Floats:
        w = tensors[name]
        return np.asarray(vg.dequantize(w) if isinstance(w, vg.Quantized) else w, np.float32)

    def linear(x: Floats, name: str) -> Floats:
        bias = weight(f"{name}.bias") if f"{name}.bias" in tensors else 0
        return np.asarray(x @ weight(f"{name}.weight").T + bias)

    def norm(x: Floats, name: str) -> Floats:
        return np.asarray(x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + c.eps) * weight(f"{name}.weight"))

    frequencies = c.rope_base ** (-np.arange(0, c.head_dim, 2) / c.head_dim)
    if "rope_freqs.weight" in tensors:
        frequencies = frequencies / weight("rope_freqs.weight")
    turn = np.exp(1j * np.outer(np.arange(tokens), frequencies)).astype(np.complex64) * c.rope_gain
    half = c.head_dim // 2
    real, imaginary = (np.s_[::2], np.s_[1::2]) if c.rope_style == "adjacent" else (np.s_[:half], np.s_[half:])

    def heads(x: Floats, name: str, rotate: bool) -> Floats:
        y = linear(x, name).reshape(tokens, -1, c.head_dim).swapaxes(0, 1)
        if f"{name}_norm.weight" in tensors:
            y = norm(y, f"{name}_norm")
        if rotate:
            turned = (y[..., real] + 1j * y[..., imaginary]) * turn
            y[..., real], y[..., imaginary] = turned.real, turned.imag
        return y.repeat(c.heads // len(y), axis=0)

    x = weight("token_embd.weight")[ids]
    for i in range(c.layers):
        block, window = f"blk.{i}", c.window if c.window and i not in c.full_layers else tokens
        seen = np.tri(tokens, dtype=bool) & ~np.tri(tokens, k=-window, dtype=bool)
        h = norm(x, f"{block}.attn_norm")
        q, k, v = (heads(h, f"{block}.attn_{part}", rotate=part != "v") for part in "qkv")
        scores = np.where(seen, q @ k.swapaxes(1, 2) * c.head_dim**-0.5, -np.inf)
        attended = np.exp(log_softmax(scores)) @ v
        x = x + linear(attended.swapaxes(0, 1).reshape(tokens, -1), f"{block}.attn_output")
        h = norm(x, f"{block}.ffn_norm")
        gate, up = linear(h, f"{block}.ffn_gate"), linear(h, f"{block}.ffn_up")
        x = x + linear(gate * np.exp(-np.logaddexp(0, -gate)) * up, f"{block}.ffn_down")
    return linear(norm(x, "output_norm"), "output" if "output.weight" in tensors else "token_embd")


def log_softmax(x: Floats) -> Floats:
    x = x - x.max(axis=-1, keepdims=True)
    return np.asarray(x - np.log(np.exp(x).sum(axis=-1, keepdims=True)))


def kl_divergence(expected: ArrayLike, logits: ArrayLike) -> Floats:
    """KL(expected || logits) for each row, in nats."""
    p, q = (log_softmax(np.asarray(x, np.float64)) for x in (expected, logits))
    return np.asarray((np.exp(p) * (p - q)).sum(axis=-1))
