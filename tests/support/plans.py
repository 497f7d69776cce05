"""Each operation's plan for a device's record, from sizes alone."""

import math

from vkgemm._plan.adamw import plan_adamw
from vkgemm._plan.attention.append import plan_append
from vkgemm._plan.attention.arguments import parse_options
from vkgemm._plan.attention.backward import plan_backward
from vkgemm._plan.attention.calls import plan_attention
from vkgemm._plan.attention.merge import plan_merge
from vkgemm._plan.attention.step import StepOperands, StepOptions, plan_step, stepping_for
from vkgemm._plan.attention.training import plan_training
from vkgemm._plan.copy import plan_copy
from vkgemm._plan.general.chain import Step
from vkgemm._plan.general.fused import plan_chain
from vkgemm._plan.general.group_norm import Grouping, plan_group_norm
from vkgemm._plan.general.indexed import Indexing, plan_gather
from vkgemm._plan.general.normalize import plan_layer_norm, plan_norm_backward, plan_softmax
from vkgemm._plan.general.operations import signature
from vkgemm._plan.general.sort import Sorting, plan_sort
from vkgemm._plan.general.totals import Total, plan_reduce, plan_scan, plan_vecdot
from vkgemm._plan.layout import IMMEDIATE, contiguous
from vkgemm._plan.matmul.calls import Options, plan_linear, plan_matmul
from vkgemm._plan.matmul.experts import plan_moe
from vkgemm._plan.matmul.patches import Window
from vkgemm._plan.matmul.scaled import plan_scaled
from vkgemm._plan.pack import plan_pack
from vkgemm._plan.recurrent import delta_layer, delta_rule
from vkgemm._plan.recurrent.conv import plan_causal_conv
from vkgemm._plan.recurrent.delta_backward import plan_delta_scan
from vkgemm._plan.recurrent.selective_scan import plan_selective_scan
from vkgemm._plan.rowwise.elementwise import plan_add, plan_rms_norm, plan_swiglu
from vkgemm._plan.rowwise.embedding import plan_embedding
from vkgemm._plan.rowwise.largest import plan_argmax, plan_topk_softmax
from vkgemm._plan.rowwise.rope import Rotation, plan_rope
from vkgemm._plan.rowwise.rotate import can_rotate, plan_rotate
from vkgemm._plan.rowwise.router import Router, plan_route
from vkgemm._plan.rowwise.sampling import plan_sample
from vkgemm._plan.windows.conv import ConvOptions, plan_conv, plan_conv_backward
from vkgemm._plan.windows.resize import Resizing, plan_resize
from vkgemm._plan.windows.sliding import Mode, Pooling, plan_pool, plan_pool_backward

DEFAULTS = Options(None, "float32", None)
EXTRAS = (None, "norm", "gate", "epilogue")


def floats(*shape):
    return contiguous("F32", shape)


def integers(*shape):
    return contiguous("I32", shape)


def linear(caps, format, m, n, k, x_type="F32", extra=None, accumulate="float32", path=None):
    x, w = contiguous(x_type, (m, k)), contiguous(format, (n, k))
    bias, residual, activation = (floats(n), floats(m, n), "gelu") if extra == "epilogue" else (None,) * 3
    norm, gate = floats(k) if extra == "norm" else None, x if extra == "gate" else None
    return plan_linear(caps, x, w, bias, residual, norm, gate, None, False, Options(None, accumulate, path, activation))


def attention_backward(caps, type, length, d, every_option=False):
    q, k = (contiguous(type, (1, heads, length, d)) for heads in (8, 2))
    mask, sinks, cap = (contiguous("BOOL", (length, length)), floats(8), 30.0) if every_option else (None,) * 3
    return plan_backward(
        caps, q, q, q, k, k, mask, sinks, None, False, parse_options(None, cap, True, None, False, None)
    )


def attention_with_dropout(caps, length, d):
    q, scores = contiguous("F16", (1, 8, length, d)), contiguous("BOOL", (1, 8, length, length))
    options = parse_options(None, None, False, None, False, None), 1.25, True
    for first in (None, q):
        yield plan_training(caps, first, first, q, q, q, scores._replace(type="F16"), scores, None, False, options)


def matmul(caps, format, batches, m, n, k, across=False):
    """`across` sums over the stored rows, as a backward pass does."""
    b = contiguous(format, (batches, k, n)) if across else contiguous(format, (batches, n, k)).swapped()
    return plan_matmul(caps, floats(batches, m, k), b, None, False, DEFAULTS)


def dense_matmul(caps, format, batches, m, n, k, x_across=False, w_across=False):
    """Both operands are of the format, and either may be stored across k."""
    a = contiguous(format, (batches, k, m)).swapped() if x_across else contiguous(format, (batches, m, k))
    b = contiguous(format, (batches, k, n)) if w_across else contiguous(format, (batches, n, k)).swapped()
    return plan_matmul(caps, a, b, None, False, DEFAULTS)


def moe_linear(caps, format, tokens, experts, top, n, k, weighted=True):
    w, weights = contiguous(format, (experts, n, k)), floats(tokens, top) if weighted else None
    steps = (floats(experts, n), floats(tokens, n), floats(k), None) if weighted and k else (None,) * 4
    return plan_moe(caps, floats(tokens, k), w, integers(tokens, top), weights, *steps, None, False, DEFAULTS)


def transposed_experts(caps, format, tokens, experts, top, n, k):
    w = contiguous(format, (experts, k, n)).swapped()
    return plan_moe(caps, floats(tokens, k), w, integers(tokens, top), *[None] * 6, False, DEFAULTS)


def token_experts(caps, format, experts, top, width, inner):
    """The two products of one token: that which goes by the router's scores, and that which weighs its results."""
    up, down = contiguous(format, (experts, 2 * inner, width)), contiguous(format, (experts, width, inner))
    by_scores = floats(1, width), up, floats(1, experts), None, None, None, floats(width), None
    yield plan_moe(caps, *by_scores, None, False, DEFAULTS._replace(top=top))
    x, added = floats(1, top, inner), (floats(experts, width), floats(1, width))
    yield plan_moe(caps, x, down, integers(1, top), floats(1, top), *added, None, x, None, False, DEFAULTS)


def scaled_mm(caps, format, m, n, k, blocked=False, path=None):
    a, b = contiguous("I8" if format == "INT2_ROW" else format, (m, k)), contiguous(format, (n, k))
    a_scale = floats(m, math.ceil(k / 128) if blocked else 1)
    b_scale = floats(math.ceil(n / 128), math.ceil(k / 128)) if blocked and not b.quantized else floats(n, 1)
    return plan_scaled(caps, a, b, a_scale, b_scale, None, False, DEFAULTS._replace(path=path))


def attention(caps, format, queries, keys, d, dv=None, heads=32, kv_heads=8, q_type="F16", every_option=False):
    q = contiguous(q_type, (1, heads, queries, d))
    k, v = (contiguous(format, (1, kv_heads, keys, width)) for width in (d, dv or d))
    extras = (floats(queries, keys), integers(1), floats(heads), floats(heads)) if every_option else (None,) * 4
    options = parse_options(None, 30.0 if every_option else None, True, None, every_option, None)
    return plan_attention(caps, q, k, v, *extras, None, None, None, False, options)


def latent_attention(caps, queries, keys):
    q, k = contiguous("F32", (1, 20, queries, 576)), contiguous("F16", (1, 1, keys, 576))
    options = parse_options(None, None, True, None, False, None, "float16")._replace(values_in_keys=True)
    return plan_attention(caps, q, k, k._replace(shape=(1, 1, keys, 512)), *[None] * 7, False, options)


def paged_attention(caps, format, sequences, queries, keys, d, is_ragged=False, page=16):
    q = contiguous("F16", (1, 32, sequences * queries, d) if is_ragged else (sequences, 32, queries, d))
    pages, table = contiguous(format, (4096, 8, page, d)), integers(sequences, keys // page)
    batch = (None, integers(sequences), None, None, table, integers(sequences + 1) if is_ragged else None)
    return plan_attention(
        caps, q, pages, pages, *batch, None, False, parse_options(None, None, True, None, False, None)
    )


def append(caps, format, batch, heads, tokens, d, style=None):
    cache, new = contiguous(format, (batch, heads, 2 * tokens, d)), floats(batch, heads, tokens, d)
    rotation = style and Rotation(1e4, style)
    return plan_append(caps, cache, cache, new, new, integers(batch), integers(1), None, None, False, (rotation, False))


def steps(caps, batch, kv_heads, group, capacity, d, tokens=1, page=0):
    """`KVCache.attend`, if it is one dispatch."""
    q, new = (contiguous("F16", (batch, heads, tokens, d)) for heads in (kv_heads * group, kv_heads))
    cache, counts = contiguous("F16", (batch, kv_heads, capacity, d)), integers(batch)
    given, causal = StepOperands(q, new, new, cache, cache, counts, counts, integers(1024)), (None, None, True)
    table, mask = floats(batch, 1, tokens, d), contiguous("BOOL", (batch, 1, 1, capacity))
    as_in_models = given._replace(cos=table, sin=table, q_norm=floats(d), k_norm=floats(d), mask=mask)
    if page:
        pages = contiguous("F16", (100, kv_heads, page, d))
        paged = {"k_cache": pages, "v_cache": pages, "block_table": integers(batch, capacity // page), "alarm": None}
        given, as_in_models = (each._replace(**paged, mask=None) for each in (given, as_in_models))
    for operands, options in (
        (given, StepOptions(parse_options(*causal, None, False, None), Rotation(1e4, "neox"))),
        (as_in_models, StepOptions(parse_options(*causal, (1023, 0), False, None), turned=d // 16 * 16)),
    ):
        if stepping := stepping_for(caps, operands, options):
            yield plan_step(caps, *operands, None, False, (stepping, options))


def recurrent_layer(caps, sequences, tokens, d, type="F32", heads=32, is_ragged=False, path=None):
    outer = (1, sequences * tokens) if is_ragged else (sequences, tokens)
    bounds = (integers(sequences + 1), None) if is_ragged else (None, integers(sequences))
    x, weight = contiguous(type, (*outer, heads * d)), contiguous(type, (heads * d, 4))
    yield plan_causal_conv(caps, x, weight, floats(sequences, heads * d, 4), None, *bounds, None, False, True)
    q, gates, state = contiguous(type, (*outer, heads, d)), floats(*outer, heads), floats(sequences, heads, d, d)
    options = delta_rule.Options(None, True, path)
    yield delta_rule.plan_delta_rule(caps, q, q, q, gates, gates, state, *bounds, None, False, options)


def delta_backward(caps, tokens, d, heads=32):
    """Its four scans."""
    x, gates, state = floats(1, tokens, heads, d), floats(1, tokens, heads), floats(1, heads, d, d)
    for named in ("bz", "abxz", "abcz", "abcxz"):
        yield plan_delta_scan(
            caps, state, *(x if name in named else None for name in "abcxz"), gates, gates, None, False, None
        )


def whole_delta_layer(caps, tokens, d, type="F32", heads=32):
    channels = 2 * heads * d
    given = [contiguous(type, (1, tokens, *shape)) for shape in ((channels,), (heads, d), (heads,), (heads,))]
    weights = floats(channels, 4), floats(heads), floats(heads), floats(d)
    states, options = (floats(1, channels, 4), floats(1, heads, d, d)), delta_layer.Options(1e-6, True)
    return delta_layer.plan_delta_layer(caps, *given, *weights, *states, *[None] * 4, False, options)


def selective_scan(caps, tokens, size, n, type="F32", heads=64):
    """With heads of one channel it is Mamba's, where each element of the state has its own decay."""
    x, dt, b = (contiguous(type, (1, tokens, *shape)) for shape in ((heads, size), (heads,), (1, n)))
    a, state, each = floats(heads, n) if size == 1 else floats(heads), floats(1, heads, size, n), floats(heads)
    return plan_selective_scan(caps, x, dt, a, b, b, state, each, each, None, integers(1), None, False, (True, None))


def weight_passes(caps, format, n, k):
    """Upload, dequantize and embedding."""
    w = contiguous(format, (n, k))
    yield plan_copy(caps, w, None, False, "F32")
    yield plan_embedding(caps, integers(7), w, None, False, None)
    if w.quantized:
        yield plan_pack(caps, w, 0, n)


def small_operations(caps, rows, width, type="F32"):
    x, even = contiguous(type, (rows, width)), contiguous(type, (rows, width + width % 2))
    yield plan_rms_norm(caps, x, floats(width), x, None, False, (None, 1e-5))
    yield plan_add(caps, x, x, None, False, (None, False))
    yield plan_swiglu(caps, x, x, None, False, None)
    yield plan_argmax(caps, x, None, False, None)
    yield plan_topk_softmax(caps, x, None, False, min(width, 8))
    yield plan_sample(caps, x, integers(rows, 9), *[IMMEDIATE] * 9, None, False, None)
    yield plan_merge(caps, x, floats(rows), x, floats(rows))
    yield plan_copy(caps, x.swapped(), None, False, "F16")
    yield plan_adamw(caps, *[floats(rows, width)] * 4, *[IMMEDIATE] * 3)
    if width <= 1024:  # a head's size, for each pair of which the planner computes an angle
        yield plan_rope(caps, even, integers(rows), None, None, False, (Rotation(1e4, "neox"), None))
        yield plan_route(caps, x, floats(width), floats(width), None, False, Router(min(width, 8), "sigmoid"))
    if can_rotate(width, width):
        yield plan_rotate(caps, x, x, x, floats(width), None, False, (None, 1e-5, None))


def general_operations(caps, rows, width, type="F32"):
    x, steps = contiguous(type, (rows, width)), [Step(signature("pow", (type, type)), (0, 1))]
    yield plan_chain(caps, x, floats(width), None, False, tuple(steps))
    steps += [Step(signature(name, (type,)), (8 + i,)) for i, name in enumerate(("sin", "gelu", "log", "tanh") * 3)]
    yield plan_chain(caps, x, x, None, False, tuple(steps))
    for count in (1, 16):  # the simple modules
        yield plan_chain(caps, x, x, None, False, (Step(signature("divide", (type, type)), (0, 1)),) * count)
    for count in (8, 16):
        yield plan_chain(caps, x, None, False, (Step(signature("sigmoid", (type,)), (0,)),) * count)
    yield plan_gather(caps, x, integers(7), None, False, Indexing((0,), 0))
    for axis in (0, 1):
        yield plan_reduce(caps, x, None, False, Total("mean", (axis,)))
        yield plan_scan(caps, x, None, False, Total("cumulative_sum", (axis,)))
        yield plan_softmax(caps, x, None, False, ("softmax", axis))
    yield plan_layer_norm(caps, x, floats(width), floats(width), None, False, (1e-5, True))
    yield plan_norm_backward(caps, x, x, floats(width), floats(rows), floats(rows), None, False, (0.0, True))
    yield plan_vecdot(caps, x, floats(width), None, False, Total("vecdot", (-1,)))
    yield plan_sort(caps, x, None, False, Sorting("sort", 1, False, width))


def conv(caps, type, batch, channels, size, taps=3, rank=2, groups=1, path=None):
    """The three sums of a convolution with its channels first."""
    x, w = (
        contiguous(type, (batch, channels, *[size] * rank)),
        contiguous(type, (channels, channels // groups, *[taps] * rank)),
    )
    options = ConvOptions((1,), (taps // 2,), (1,), groups, False, path=path)
    yield plan_conv(caps, x, w, contiguous(type, (channels,)), None, False, options)
    yield plan_conv_backward(caps, x, x, w, None, False, options)


def image_operations(caps, size, type="F32"):
    x, window = contiguous(type, (2, 8, size, size)), Window((3,), (1,), (1,), (1,))
    for mode in (Mode.LARGEST, Mode.AVERAGES):
        pooling = Pooling("pool", mode, window, gives_indices=mode == Mode.LARGEST)
        yield plan_pool(caps, x, None, False, pooling)
        yield plan_pool_backward(
            caps, x, x._replace(type="I64") if pooling.gives_indices else None, None, False, (pooling, x.shape)
        )
    for backward in (False, True):
        yield plan_resize(caps, x, None, False, Resizing((2 * size,), "linear", False, backward=backward))
    yield plan_group_norm(caps, x, floats(8), floats(8), None, False, Grouping(2, 1e-5, "silu", True))
    yield next(conv(caps, type, 2, 8, size, 7, groups=8))


def dispatches(plan):
    return [*plan._dispatches, *([plan._derivation.dispatch] if plan._derivation else [])]
