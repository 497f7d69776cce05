"""The work that bench/operations.py times, as data."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import vkgemm as vg
from vkgemm._plan.layout import Shape

if TYPE_CHECKING:
    from torch import Tensor

BANDWIDTH_TARGET = 0.85  # of a copy's, for the rows with no target in microseconds


class Row(NamedTuple):
    """Each operand is a format and a shape. "causal" is such a mask, and "ids" are indices of as many rows.

    "shares" lie from 0 to 1, and "decays" are their logarithms.
    """

    name: str
    target_us: float | None
    operands: tuple[tuple[str, Shape], ...]
    ours: Callable[..., Any]
    peer: Callable[..., Any] | None = None  # takes the module `torch` first; without it, `ours` serves tensors too
    can_shrink: bool = True  # False where its sizes depend on one another


def _all(format: str, *shapes: Shape) -> tuple[tuple[str, Shape], ...]:
    return tuple((format, shape) for shape in shapes)


def _attend(torch: Any, q: Any, k: Any, v: Any, mask: Any = None) -> Any:
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=q.shape[1] > k.shape[1])


def _quantized(n: int, k: int, m: int, target_us: float) -> Row:
    operands = (("F32", (m, k)), ("Q4_K", (n, k)))
    return Row(f"Q4_K {n} x {k}, m = {m}", target_us, operands, vg.linear, lambda _, x, w: x.half() @ w.T)


def _delta_rule(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any) -> Any:
    return vg.gated_delta_rule(q, k, v, g, beta, state, normalize_qk=True)


def _delta_rule_by_tokens(torch: Any, q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any) -> Any:
    """PyTorch has no kernel for it."""
    q, k = (
        torch.nn.functional.normalize(each, dim=-1).repeat_interleave(v.shape[2] // k.shape[2], 2) for each in (q, k)
    )
    results = []
    for t in range(v.shape[1]):
        key, state = k[:, t, :, :, None], state * g[:, t, :, None, None].exp()
        state = state + key * (beta[:, t, :, None] * (v[:, t] - (key * state).sum(2)))[:, :, None]
        results.append((q[:, t, :, :, None] * state).sum(2))
    return torch.stack(results, 1) * q.shape[3] ** -0.5


def _convolve(torch: Any, x: Any, weight: Any, state: Any) -> Any:
    seen = torch.cat([state[..., 1:], x.mT], -1)
    return torch.nn.functional.silu(torch.nn.functional.conv1d(seen, weight[:, None], groups=len(weight))).mT


def _recurrent(tokens: int, rule_us: float, conv_us: float) -> tuple[Row, Row]:
    keys, gates = (1, tokens, 16, 128), (1, tokens, 32)
    heads = _all("F32", keys, keys, (*gates, 128))
    rule = (*heads, ("decays", gates), ("shares", gates), ("F32", (1, 32, 128, 128)))
    conv = _all("F32", (1, tokens, 8192), (8192, 4), (1, 8192, 4))
    return (
        Row(f"gated_delta_rule, t = {tokens}", rule_us, rule, _delta_rule, _delta_rule_by_tokens),
        Row(f"causal_conv, t = {tokens}", conv_us, conv, partial(vg.causal_conv, activation="silu"), _convolve),
    )


def _wide_heads(queries: int, keys: int, latent_us: float, wide_us: float) -> tuple[Row, Row]:
    """GLM-4.7-Flash's latent attention, and Gemma 4's heads of 512."""
    latent, wide = (
        _all("F16", (1, 20, queries, 576), (1, 1, keys, 576)),
        _all("F16", (1, 16, queries, 512), *[(1, 2, keys, 512)] * 2),
    )
    return (
        Row(
            f"latent attention, {queries} x {keys}",
            latent_us,
            latent,
            lambda q, k: vg.attention(q, k, k[..., : k.shape[3] * 8 // 9]),
            lambda torch, q, k: _attend(torch, q, k, k[..., : k.shape[3] * 8 // 9]),
        ),
        Row(f"attention d = 512, {queries} x {keys}", wide_us, wide, vg.attention, _attend),
    )


def _route(torch: Any, logits: Any, bias: Any) -> Any:
    scores = logits.sigmoid()
    weights = scores.gather(1, (scores + bias).topk(8).indices)
    return weights / weights.sum(1, keepdim=True)


def _rotate(torch: Any, x: Any, cos: Any, sin: Any, weight: Any) -> Any:
    x = torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-5)
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def _delta_layer(tokens: int, target_us: float) -> Row:
    gates, channels = (1, tokens, 32), 8192
    given = _all("F32", (1, tokens, channels), (*gates, 128), gates, gates, (channels, 4))
    operands = (*given, ("decays", (32,)), *_all("F32", (32,), (128,), (1, channels, 4), (1, 32, 128, 128)))
    name = f"gated_delta_layer, t = {tokens}"
    return Row(name, target_us, operands, vg.gated_delta_layer, _delta_layer_in_steps, can_shrink=False)


def _delta_layer_in_steps(torch: ModuleType, *operands: Tensor) -> Tensor:
    x, z, a, b, conv_weight, rate, dt_bias, norm_weight, conv_state, state = operands
    functions = torch.nn.functional
    q, k, v = _convolve(torch, x, conv_weight, conv_state).unflatten(-1, (-1, 128)).split((16, 16, 32), 2)
    y = _delta_rule_by_tokens(torch, q, k, v, rate * functions.softplus(a + dt_bias), b.sigmoid(), state)
    return _gated_norm_in_steps(torch, y, z, norm_weight, eps=1e-6)


def _gated_norm_in_steps(torch: ModuleType, x: Tensor, gate: Tensor, weight: Tensor, eps: float = 1e-5) -> Tensor:
    y: Tensor = torch.nn.functional.rms_norm(x, weight.shape, weight, eps) * torch.nn.functional.silu(gate)
    return y


def _scan(name: str, tokens: int, heads: int, size: int, rates: Shape, n: int, target_us: float) -> Row:
    x, b = (1, tokens, heads, size), (1, tokens, 1, n)
    operands = (("F32", x), ("shares", x[:3]), ("decays", rates), *_all("F32", b, b, (1, heads, size, n)))
    return Row(f"selective_scan, {name}, t = {tokens}", target_us, operands, vg.selective_scan, _scan_by_tokens)


def _scan_by_tokens(torch: ModuleType, *operands: Tensor) -> Tensor:
    """PyTorch has no kernel for it."""
    (x, dt, a, b, c, state), results = operands, []
    for t in range(x.shape[1]):
        step = dt[:, t, :, None, None]
        state = state * (step * a.reshape(len(a), 1, -1)).exp() + step * x[:, t, :, :, None] * b[:, t, :, None]
        results.append((state * c[:, t, :, None]).sum(-1))
    y: Tensor = torch.stack(results, 1)
    return y


def _memory_bound(format: str) -> tuple[Row, ...]:
    shape, line = (16384, 4096), (4096,)
    x, two = _all(format, shape), _all(format, shape, shape)
    fused = vg.fuse(lambda a, b: vg.tanh(a * 2 + b) * a)
    rows = (
        Row("a + b", None, two, lambda a, b: a + b),
        Row("a * row", None, _all(format, shape, line), lambda a, b: a * b),
        Row("a > b", None, two, lambda a, b: a > b),
        Row("exp", None, x, vg.exp, lambda torch, a: torch.exp(a)),
        Row("gelu", None, x, vg.gelu, lambda torch, a: torch.nn.functional.gelu(a)),
        Row("tanh(a * 2 + b) * a, fused", None, two, fused, lambda torch, a, b: torch.tanh(a * 2 + b) * a),
        Row("sum", None, x, lambda a: a.sum()),
        Row("sum of rows", None, x, lambda a: a.sum(1)),
        Row("sum of columns", None, x, lambda a: a.sum(0)),
        Row("max of rows", None, x, lambda a: a.max(1), lambda _, a: a.amax(1)),
        Row("cumsum of rows", None, x, lambda a: a.cumsum(1)),
        Row("softmax", None, x, vg.softmax, lambda _, a: a.softmax(-1)),
        Row(
            "layer_norm",
            None,
            _all(format, shape, line, line),
            vg.layer_norm,
            lambda torch, a, weight, bias: torch.nn.functional.layer_norm(a, weight.shape, weight, bias),
        ),
        Row("a[ids]", None, (*x, ("ids", shape[:1])), lambda a, ids: a[ids]),
    )
    return tuple(row._replace(name=f"{format} {row.name}") for row in rows)


_SQUARE = (4096, 4096)
_SQUARES = _all("F16", _SQUARE, _SQUARE)
_MASKED = (*_all("F16", (1, 32, 2048, 128), *[(1, 8, 2048, 128)] * 2), ("causal", (2048, 2048)))
ROWS = (
    Row("F16 4096^3, a @ b", 400, _SQUARES, lambda a, b: a @ b),
    Row("F16 4096^3, a @ b.T", 400, _SQUARES, lambda a, b: a @ b.T),
    Row("F16 4096^3, a.T @ b", 400, _SQUARES, lambda a, b: a.T @ b),
    Row(
        "dy @ w, Q4_K 4096 x 14336, 512 rows", 260, (("F16", (512, 4096)), ("Q4_K", (4096, 14336))), lambda a, b: a @ b
    ),
    Row("a.T @ b, 16 x 4096, k = 2048", 14, _all("F16", (2048, 16), (2048, 4096)), lambda a, b: a.T @ b),
    Row("2048 x 4096 onto 16", 11, _all("F16", (2048, 4096), (16, 4096)), lambda a, b: a @ b.T),
    Row("96 of 512 x 64 x 512, a @ b.T", 45, _all("F16", *[(96, 512, 64)] * 2), lambda a, b: a @ b.mT),
    Row("96 of 512 x 64 x 512, a @ b", 45, _all("F16", (96, 512, 64), (96, 64, 512)), lambda a, b: a @ b),
    Row("96 of 512 x 512 x 64", 45, _all("F16", (96, 512, 512), (96, 512, 64)), lambda a, b: a @ b),
    Row("F16 4096 x 768 x 3072", 62, _all("F16", (4096, 768), (3072, 768)), lambda a, b: a @ b.T),
    Row("F32 4096^3, a @ b", 1600, _all("F32", _SQUARE, _SQUARE), lambda a, b: a @ b),
    Row(
        "attention 2048^2, causal as a mask",
        190,
        _MASKED,
        lambda q, k, v, mask: vg.attention(q, k, v, mask=mask),
        _attend,
    ),
    Row("attention d = 64, 32 x 128 tokens", 15, _all("F16", *[(32, 12, 128, 64)] * 3), vg.attention, _attend),
    Row("attention d = 64, 1 x 1500 tokens", 52, _all("F16", *[(1, 20, 1500, 64)] * 3), vg.attention, _attend),
    Row(
        "rms_norm F16 4096^2",
        32,
        _all("F16", _SQUARE, _SQUARE[1:]),
        vg.rms_norm,
        lambda torch, x, weight: torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-5),
    ),
    Row(
        "transposed copy F32 4096^2",
        130,
        _all("F32", _SQUARE),
        lambda a: a.T.astype(np.float32),
        lambda _, a: a.T.contiguous(),
    ),
    _quantized(5120, 13824, 1, 19.5),
    *(_quantized(4096, 14336, m, target_us) for m, target_us in ((1, 15.5), (2, 17), (8, 18), (16, 20))),
    *_memory_bound("F32"),
    *_memory_bound("F16"),
    Row(
        "moe_route, 8 of 256",
        4,
        _all("F32", (1, 256), (256,)),
        lambda logits, bias: vg.moe_route(logits, 8, scoring="sigmoid", bias=bias)[0],
        _route,
    ),
    Row(
        "rotate after a norm, 32 x 512 x 128",
        10,
        _all("F32", (32, 512, 128), (512, 128), (512, 128), (128,)),
        lambda x, cos, sin, weight: vg.rotate(x, cos, sin, norm=weight),
        _rotate,
    ),
    *_wide_heads(1, 8192, 20, 25),
    *_wide_heads(512, 4096, 600, 500),
    *_recurrent(1, 6, 4),
    *_recurrent(512, 300, 20),
    *(_delta_layer(tokens, target_us) for tokens, target_us in ((1, 7), (512, 150))),
    *(_scan("Mamba-2", tokens, 128, 64, (128,), 128, target_us) for tokens, target_us in ((1, 8), (512, 300))),
    *(_scan("Mamba", tokens, 5120, 1, (5120, 16), 16, target_us) for tokens, target_us in ((1, 6), (512, 150))),
    Row(
        "gated_rms_norm, 512 x 32 x 128",
        15,
        _all("F32", (512, 32, 128), (512, 32, 128), (128,)),
        vg.gated_rms_norm,
        _gated_norm_in_steps,
    ),
)
