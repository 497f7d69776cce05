"""The steps that the rows of `ARCHITECTURES` take to undo what llama.cpp's converter did to a model's tensors."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vkgemm._checkpoints.gguf_keys import Keys
from vkgemm._checkpoints.rope import head_size
from vkgemm._weights.quantized import Quantized, dequantize, from_blocks, permuted_columns

Stored = Quantized | NDArray[np.generic]  # what `load_gguf` and `load_safetensors` give
Order = NDArray[np.intp]  # the file's place of each of the model's rows or columns


class Unread(NamedTuple):
    """A tensor whose values are not read until they are needed."""

    shape: tuple[int, ...]
    read: Callable[[], Stored]

    def then(self, change: Callable[[Stored], Stored]) -> "Unread":
        return Unread(self.shape, lambda: change(self.read()))

    def rows(self, places: Order) -> "Unread":
        return Unread((len(places), *self.shape[1:]), lambda: self.read()[places])


Tensors = dict[str, Unread]  # under the file's names
Step = Callable[[Tensors, Keys], None]


def norms_from_zero(tensors: Tensors, keys: Keys) -> None:
    """The model adds 1 to its norms' weights, and the file has them with the 1 added."""
    for name, tensor in tensors.items():
        if name.endswith("norm.weight") and not name.endswith("ssm_norm.weight"):
            tensors[name] = tensor.then(lambda stored: dequantize(stored) - 1)


def rope_halves(tensors: Tensors, keys: Keys) -> None:
    """Rope turns pairs of values, which are neighbours in the file, and half a head apart in the model."""
    size = head_size(keys)
    for name in _named(tensors, "attn_q", "attn_k"):
        _reorder(tensors, name, _swapped(tensors[name].shape[0] // size, size // 2, 2, 1))


def qkv_by_head(tensors: Tensors, keys: Keys) -> None:
    """The file has all of q, then k, then v, and the model has them head by head."""
    for name in _named(tensors, "attn_qkv"):
        _reorder(tensors, name, _swapped(1, 3, keys.size("attention.head_count"), head_size(keys)))


def unshared_keys_only(tensors: Tensors, keys: Keys) -> None:
    """Layers that take an earlier layer's keys and values may still have projections, which nothing reads."""
    for layer in range(keys.layers - keys.size("attention.shared_kv_layers", 0), keys.layers):
        for part in "attn_k", "attn_v", "attn_k_norm":
            tensors.pop(f"blk.{layer}.{part}.weight", None)
        fused, output = f"blk.{layer}.attn_qkv.weight", tensors.get(f"blk.{layer}.attn_output.weight")
        if output and fused in tensors and output.shape[-1] < tensors[fused].shape[0]:
            tensors[f"blk.{layer}.attn_q.weight"] = tensors.pop(fused).rows(np.arange(output.shape[-1]))


def value_heads_by_key_head(tensors: Tensors, keys: Keys) -> None:
    """The delta rule's value heads that share a key head are neighbours in the model. The file deals them in turn."""
    key_heads, heads = keys.size("ssm.group_count"), keys.size("ssm.time_step_rank")
    per_head, per_value = (
        _swapped(1, heads // key_heads, key_heads, size) for size in (1, keys.size("ssm.inner_size") // heads)
    )
    before = 2 * key_heads * keys.size("ssm.state_size")  # the queries and keys
    for name in _named(tensors, "ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
        _reorder(tensors, name, per_head)
    for name in _named(tensors, "attn_gate"):
        _reorder(tensors, name, per_value)
    for name in _named(tensors, "attn_qkv", "ssm_conv1d"):
        _reorder(tensors, name, np.concatenate([np.arange(before), before + per_value]))
    for name in _named(tensors, "ssm_out"):
        _check(name, tensors[name].shape[-1], len(per_value))
        tensors[name] = tensors[name].then(lambda stored: permuted_columns(stored, per_value))


def projections_by_kind(tensors: Tensors, keys: Keys) -> None:
    """Qwen3-Next joins the delta rule's projections, key head by key head. Qwen3.5's model has each by itself."""
    key_heads, size = keys.size("ssm.group_count"), keys.size("ssm.state_size")
    heads, values = (keys.size(key) // key_heads for key in ("ssm.time_step_rank", "ssm.inner_size"))
    for joined, parts in (
        ("ssm_ba", {"ssm_beta": [heads], "ssm_alpha": [heads]}),
        ("ssm_in", {"attn_qkv": [size, size, values], "attn_gate": [values]}),  # in older files
    ):
        widths = [width for each in parts.values() for width in each]
        places = np.arange(key_heads * sum(widths)).reshape(key_heads, -1)
        for name in _named(tensors, joined):
            whole, pieces = tensors.pop(name), iter(np.split(places, np.cumsum(widths), axis=1))
            _check(name, whole.shape[0], places.size)
            for part, each in parts.items():
                tensors[name.replace(joined, part)] = whole.rows(np.concatenate([next(pieces).ravel() for _ in each]))


def one_latent_projection(tensors: Tensors, keys: Keys) -> None:
    """The file expands the latent by two matrices. The keys' is transposed, so their join cannot stay in blocks."""

    def joined(k: Unread, v: Unread) -> Stored:
        halves = k.read(), v.read()
        whole = np.hstack([dequantize(halves[0]).swapaxes(1, 2), dequantize(halves[1])]).reshape(-1, k.shape[1])
        return decoded(whole) if any(isinstance(each, Quantized) for each in halves) else whole

    for name in _named(tensors, "attn_k_b"):
        k, v = tensors[name], tensors.get(values := name.replace("_k_b", "_v_b"))
        if v and len(k.shape) == len(v.shape) == 3 and k.shape[:2] == v.shape[::2]:
            shape = k.shape[0] * (k.shape[2] + v.shape[1]), k.shape[1]
            tensors.setdefault(name.replace("_k_b", "_kv_b"), Unread(shape, partial(joined, k, v)))
            del tensors[name], tensors[values]


def part_of(name: str) -> str:
    """What a layer's tensor is: "attn_q" for "blk.0.attn_q.bias". It is empty for any other."""
    return found[1] if (found := re.fullmatch(r"blk\.\d+\.(\w+)(\.\w+)?", name)) else ""


def decoded(values: NDArray[np.floating]) -> Quantized:
    """Floats that the file has quantized. As blocks of one, they are not encoded a second time."""
    return from_blocks(np.ascontiguousarray(values, np.float32), "F32", values.shape)


def _named(tensors: Tensors, *parts: str) -> list[str]:
    """The names of these parts' weights and biases, in every layer."""
    return [name for name in tensors if part_of(name) in parts]


def _swapped(groups: int, outer: int, inner: int, run: int) -> Order:
    """The order that turns [groups, outer, inner, run] into [groups, inner, outer, run]."""
    return np.arange(groups * outer * inner * run).reshape(groups, outer, inner, run).swapaxes(1, 2).ravel()


def _reorder(tensors: Tensors, name: str, order: Order) -> None:
    _check(name, tensors[name].shape[0], len(order))
    tensors[name] = tensors[name].rows(order)


def _check(name: str, size: int, expected: int) -> None:
    if size != expected:
        raise ValueError(f"its tensor {name!r} has an axis of {size}, but its keys make that {expected}")
