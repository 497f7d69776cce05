"""`attention_backward`: a fused kernel or, where that cannot serve, products and chains over blocks of queries."""

import itertools
import math
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from vkgemm._core.errors import UnsupportedError
from vkgemm._engine.array import Array, asarray, check_same_device, upload, zeros
from vkgemm._engine.host import HostData
from vkgemm._ops.attention import attention
from vkgemm._ops.call import Call, describe, require
from vkgemm._ops.general.along_lines import softmax
from vkgemm._ops.general.creation import arange
from vkgemm._ops.general.elementwise import clip, exp, tanh, where
from vkgemm._ops.general.expression import fuse
from vkgemm._ops.matmul import matmul
from vkgemm._plan.attention.arguments import NO_LIMIT, Options, parse_options
from vkgemm._plan.attention.backward import OP, plan_backward
from vkgemm._plan.attention.training import plan_training
from vkgemm._plan.checks import check_floats

MOST_SCORES = 1 << 24  # in a block, of which four float32 arrays are alive at once


class _Block(NamedTuple):
    sequences: slice
    queries: slice
    keys: slice


def attention_backward(
    grad_out: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    *,
    scale: float | None = None,
    mask: Any = None,
    causal: bool | str = False,
    window: tuple[int | None, int | None] | None = None,
    kv_lengths: Any = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    qk_precision: str = "float32",
    path: str | None = None,
) -> tuple[Any, Any, Any]:
    """The gradients of q, k and v, from that of `out`. `attention` gave `out` and `lse`, with the same options."""
    require(OP, grad_out=grad_out, out=out, lse=lse)
    options = {"scale": scale, "mask": mask, "causal": causal, "window": window, "kv_lengths": kv_lengths}
    options |= {"softcap": softcap, "alibi_slopes": alibi_slopes, "sinks": sinks, "path": path}
    forward = describe(OP, attention, (q, k, v), options | {"qk_precision": qk_precision})
    forward.plan()  # refuses what `attention` refuses
    inputs = [each if isinstance(each, Array) else HostData(OP, each) for each in (grad_out, out, lse)]
    inputs += forward.inputs[:7]  # it takes no block table or offsets
    _check(inputs, forward.device, path)
    arrays = [upload(forward.device, each) if isinstance(each, HostData) else each for each in inputs]
    dq, dk, dv = _gradients(forward.request.arguments[-1], *arrays)
    return (dq, dk, dv) if isinstance(q, Array) else (dq.numpy(), dk.numpy(), dv.numpy())


def _check(inputs: list[Any], device: Any, path: str | None) -> None:
    grad_out, out, lse, q, k, v = (each.layout if isinstance(each, HostData) else each._layout for each in inputs[:6])
    check_floats(OP, grad_out=grad_out, out=out, lse=lse)
    result = (*q.shape[:3], v.shape[3])
    for name, layout, shape in (("grad_out", grad_out, result), ("out", out, result), ("lse", lse, result[:3])):
        if layout.shape != shape:
            raise ValueError(
                f"{OP}: {name} must have shape {shape} for q {q.shape} and v {v.shape}, not {layout.shape}"
            )
    for each in inputs[:3]:
        if isinstance(each, Array):
            check_same_device(OP, device, each.device)
    if path == "coopmat2" and not {each.type for each in (grad_out, q, k, v)} <= {"F16", "BF16"}:
        raise UnsupportedError(f"{OP}: coopmat2 has no float32 product, so it needs 16-bit grad_out, q, k and v")


def _gradients(options: Options, grad_out: Array, out: Array, lse: Array, *operands: Any) -> Any:
    *usual, lengths, slopes, sinks = operands
    if lengths is None and slopes is None:
        with suppress(UnsupportedError):
            return Call(OP, plan_backward, (grad_out, out, *usual, sinks), None, options).run()
    return _Backward(options, grad_out, lse, *operands).gradients()


class _Backward:
    def __init__(self, options: Options, grad_out: Array, lse: Array, *operands: Any) -> None:
        self.q, k, v, mask, lengths, slopes, sinks = operands
        self.options, self.grad_out, self.device = options, grad_out, self.q.device
        self.k, self.v = (each.astype(np.float32) if each._layout.quantized else each for each in (k, v))
        (self.batch, self.heads, self.lq, d), (self.kv_heads, self.lk) = self.q.shape, k.shape[1:3]
        self.scale = d**-0.5 if options.scale is None else options.scale
        self.mask = None if mask is None else mask[(None,) * (4 - mask.ndim)]
        self.slopes = None if slopes is None else slopes.reshape(-1, self.heads, 1, 1)
        self.lengths = None if lengths is None else clip(lengths, 0, self.lk).reshape(-1, 1, 1, 1)
        # A product with a 16-bit operand rounds the other to float16.
        self.widens = not options.may_round and options.path != "coopmat2"
        self.unit_keys, self.key_sizes = _sizes_apart(self.k, np.float32 if self.widens else np.float16)
        self.key_shares = _key_shares(lse[..., None], None if sinks is None else sinks[:, None, None])

    def gradients(self) -> tuple[Array, Array, Array]:
        dq = zeros(self.q.shape, self.q.dtype, device=self.device)
        dk, dv = (zeros(each.shape, device=self.device) for each in (self.k, self.v))
        for block in self._blocks():
            rows, keys = ((block.sequences, slice(None), each) for each in block[1:])
            q, grad_out, k = self._grouped(self.q[rows]), self._grouped(self.grad_out[rows]), self.k[keys]
            scores = self._product(q, k.mT)
            logits = self._logits(scores.reshape(*self.q[rows].shape[:3], k.shape[2]), block)
            weights = self._grouped(_shared_out(softmax(logits), logits, self.key_shares[rows]))
            del logits
            dv[keys] += self._product(weights.mT, grad_out)
            d_weights = self._product(grad_out, self.v[keys].mT)
            # Not from `out`, whose error would be multiplied by whatever offset the keys share.
            row_terms = _weighted(weights, d_weights).sum(-1, keepdims=True)
            d_scores = _d_scores(weights, d_weights, row_terms, scores, self.scale, self.options.softcap)
            del scores, weights, d_weights
            dq[rows] = self._product(d_scores * self.key_sizes[keys].mT, self.unit_keys[keys]).reshape(dq[rows].shape)
            dk[keys] += self._product(d_scores.mT, q)
            del d_scores  # before the next block's are made
        return dq, asarray(dk, self.k.dtype), asarray(dv, self.v.dtype)

    def _blocks(self) -> list[_Block]:
        """Each has only the keys that its queries can reach."""
        row_scores = max(self.heads * self.lk, 1)
        rows = max(min(self.lq, MOST_SCORES // row_scores), 1)
        sequences, blocks = max(MOST_SCORES // (rows * row_scores), 1), []
        shift = 0 if self.options.upper_left else self.lk - self.lq
        for sequence, row in itertools.product(range(0, self.batch, sequences), range(0, self.lq, rows)):
            end_row = min(row + rows, self.lq)
            first = max(row + shift - self.options.reach_left, 0) if self.lengths is None else 0
            end = min(end_row + shift + self.options.reach_right, self.lk)
            if first < end and self.heads:
                blocks.append(_Block(slice(sequence, sequence + sequences), slice(row, end_row), slice(first, end)))
        return blocks

    def _grouped(self, x: Array) -> Array:
        """The query heads of one KV head become rows of one matrix, so a product also adds over them."""
        return x.reshape(len(x), self.kv_heads, -1, x.shape[3])

    def _product(self, a: Array, b: Array) -> Any:
        if self.widens:
            a, b = asarray(a, np.float32), asarray(b, np.float32)
        return matmul(a, b, out_dtype=np.float32, path=self.options.path)

    def _logits(self, scores: Array, block: _Block) -> Any:
        options = self.options
        mask, lengths, slopes = (_part(each, block) for each in (self.mask, self.lengths, self.slopes))
        keys = arange(block.keys.start, block.keys.stop, device=self.device)
        positions = arange(block.queries.start, block.queries.stop, device=self.device)[:, None]
        if not options.upper_left:
            positions = positions + ((self.lk if lengths is None else lengths) - self.lq)

        @fuse
        def logits(x: Any, keys: Any, positions: Any, mask: Any, lengths: Any, slopes: Any) -> Any:
            x = tanh(x * (self.scale / options.softcap)) * options.softcap if options.softcap else x * self.scale
            ahead = keys - positions
            if slopes is not None:
                x = x - slopes.astype(np.float32) * abs(ahead)
            if mask is not None:
                x = where(mask, x, -math.inf) if mask.dtype == np.bool_ else _added(x, mask)
            if options.reach_left < NO_LIMIT:
                x = where(ahead < -options.reach_left, -math.inf, x)
            if options.reach_right < NO_LIMIT:
                x = where(ahead > options.reach_right, -math.inf, x)
            return x if lengths is None else where(keys < lengths, x, -math.inf)

        return logits(scores, keys, positions, mask, lengths, slopes)


def _sizes_apart(k: Array, dtype: type[np.floating[Any]]) -> tuple[Array, Array]:
    """Finite keys of about unit size, and their sizes `[..., lk, 1]`.

    dq is a sum over hidden keys too, with factors of 0. In this form they can neither make it NaN nor take the others'
    digits. A query that does see a key which is not finite has weights of NaN already.
    """
    finite = fuse(lambda x: where(abs(x) < math.inf, x.astype(np.float32), 0.0))(k)
    sizes = clip(abs(finite).max(-1, keepdims=True), 1e-37, 1e37)  # their inverses are normal numbers too
    return asarray(finite / sizes, dtype), sizes


def _added(logits: Any, mask: Any) -> Any:
    """Minus infinity hides even a logit of NaN."""
    return where(mask == -math.inf, -math.inf, logits + mask)


def _part(x: Array | None, block: _Block) -> Array | None:
    """Of an array that broadcasts to the scores."""
    if x is None:
        return None
    key = (block.sequences, slice(None), block.queries, block.keys)
    return x[tuple(each if size > 1 else slice(None) for each, size in zip(key, x.shape, strict=True))]


# The weights come from a softmax, and not from `exp(logit - lse)`, which a large additive mask robs of its digits.
@fuse
def _key_shares(lse: Any, sinks: Any) -> Any:
    """What a row's weights add up to."""
    lse = lse.astype(np.float32)
    return where(lse == -math.inf, 0.0, 1.0 if sinks is None else 1 - exp(sinks - lse))


@fuse
def _shared_out(weights: Any, logits: Any, shares: Any) -> Any:
    """A hidden key weighs nothing, even where its row's softmax is NaN, as that of a row with no keys is."""
    return where(logits == -math.inf, 0.0, weights * shares)


@fuse
def _weighted(weights: Any, terms: Any) -> Any:
    """A hidden key's term may be NaN."""
    return where(weights == 0, 0.0, weights * terms)


@fuse
def _d_scores(weights: Any, d_weights: Any, row_terms: Any, scores: Any, scale: float, softcap: float | None) -> Any:
    terms = (d_weights - row_terms) * scale
    if softcap:
        capped = tanh(scores * (scale / softcap))
        terms = terms * (1 - capped * capped)
    return _weighted(weights, terms)


def training_attention(
    operands: tuple[Array | None, ...], is_causal: bool, scale: float | None, gain: float, wants_logits: bool = False
) -> Call:
    """For PyTorch's attention, whose causal mask starts at the upper left. `plan_training` names the operands."""
    options = parse_options(scale, None, is_causal and "upper_left", None, False, None)
    return Call(OP, plan_training, operands, None, (options, gain, wants_logits))
