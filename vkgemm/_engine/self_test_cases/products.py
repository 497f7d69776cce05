"""Questions for the products' kernels, for the passes round them, and for the upload of quantized weights."""

import ml_dtypes
import numpy as np

from vkgemm._core.caps import Caps
from vkgemm._engine.self_test_cases.question import ROWS, SUBNORMAL, Question, Questions, integers, shuffled, waves
from vkgemm._oracle import reference, tolerances
from vkgemm._plan.copy import copy, plan_copy
from vkgemm._plan.layout import Layout, contiguous
from vkgemm._plan.matmul.calls import Options, plan_linear
from vkgemm._plan.matmul.experts import plan_moe
from vkgemm._plan.matmul.lowering import Epilogue, sum_splits
from vkgemm._plan.matmul.narrowing import LARGEST_POWERS, find_scale_exponents
from vkgemm._plan.matmul.problem import SCALE_BLOCK, Scaling
from vkgemm._plan.matmul.routing import Routing, sort_pairs
from vkgemm._plan.matmul.rows import Rows, Scales
from vkgemm._plan.matmul.scaled import plan_scaled
from vkgemm._plan.plan import Builder, Operand, Plan
from vkgemm._weights.groups import from_groups
from vkgemm._weights.quantized import dequantize
from vkgemm._weights.samples import random_weights

BFLOAT_SUBNORMAL = 2e-39
_DEFAULTS = Options(None, "float32", None)
_NO_EXTRAS = (None,) * 4  # linear's bias, residual, norm and gate


def product(kernel: str, scale: int) -> Question:
    rows, k = ROWS * scale, 256 * scale
    if kernel.startswith("integer"):
        return _integers(rows, k)
    x = waves(rows, k)
    if kernel == "matmul_bytes":
        codes, options = random_weights("Q8_0", (rows + 1, k)), _DEFAULTS._replace(accumulate="int32")
        inputs = (x, codes, *_NO_EXTRAS)
        return Question(plan_linear, inputs, options, lambda: [reference.linear(x, codes)], tolerances.RELAXED_SUMS)
    if kernel == "matmul_split":
        wide, tolerance = waves(rows + 1, k), tolerances.MEASURED_FLOAT32_PRODUCT
        return Question(plan_linear, (x, wide, *_NO_EXTRAS), _DEFAULTS, lambda: [reference.linear(x, wide)], tolerance)
    if kernel == "matmul_bfloat":  # some rows of w are subnormal, and so are their results
        sizes = np.resize([1, 1, 1, BFLOAT_SUBNORMAL], (rows + 1, 1))
        x, w = (each.astype(ml_dtypes.bfloat16) for each in (x, waves(rows + 1, k, dtype=np.float16) * sizes))
        options = _DEFAULTS._replace(out_dtype=np.float32)
        return Question(plan_linear, (x, w, *_NO_EXTRAS), options, lambda: [reference.linear(x, w)])
    # Some rows of w are subnormal. In others an outlier meets a zero, so the products that count are very small.
    is_across = kernel == "matmul_strided"
    w = waves(k, 8 * (rows // 8 + 1), dtype=np.float16).T if is_across else waves(rows + 1, k, dtype=np.float16)
    w[::4] *= SUBNORMAL
    x[:, :2], w[:, 0], w[1::4, 1] = (100, 0), 0, 1e4
    return Question(plan_linear, (x, w, *_NO_EXTRAS), _DEFAULTS, lambda: [reference.linear(x, w)])


def _integers(rows: int, k: int) -> Question:
    a, b = (waves(height, k, dtype=np.int8, size=127) for height in (rows, rows + 1))
    one = np.ones(1, np.float32)
    return Question(plan_scaled, (a, b, one, one), _DEFAULTS, lambda: [reference.linear(a, b)])


def _two_bit_weights() -> Question:
    a, one = waves(9, 256, dtype=np.int8, size=127), np.ones(1, np.float32)
    b = from_groups(waves(33, 256, dtype=np.int8, size=2) + 1, 0.5, 1.5, bits=2, group_size=-1)
    return Question(plan_scaled, (a, b, one, one), _DEFAULTS, lambda: [reference.linear(a, b)]).on("integer_plain")


def _block_scales() -> Question:
    """Each row gets the float32 exponent of the most that its scales allow."""
    scales = np.exp(waves(ROWS, 3, size=20))
    exponents = (scales.max(1).view(np.uint32) >> 23) + LARGEST_POWERS["E4M3"]
    return Question(_plan_scale_exponents, (scales,), None, lambda: [exponents])


def _plan_scale_exponents(caps: Caps, scales: Layout, *unused: object) -> Plan:
    builder, (rows, blocks) = Builder("scaled_mm", caps, inputs=1), scales.shape
    result, k = builder.output(contiguous("U8", (rows,))), blocks * SCALE_BLOCK
    unread = Operand(0, contiguous("E4M3", (rows, k)))
    w = Rows(unread, rows, k, k, scales=Scales(Operand(0, scales), Scaling.ROW_BLOCKS))
    copy(builder, find_scale_exponents(builder, w), result)
    return builder.plan


def _weights_across_k() -> Question:
    x, w = waves(17, 64), random_weights("Q8_0", (64, 64)).T
    question = Question(plan_linear, (x, w, *_NO_EXTRAS), _DEFAULTS, lambda: [x @ dequantize(w, np.float64).T])
    return question.on("matmul_strided")


def _weighed_experts() -> Question:
    x, w, weights = waves(3, 32), waves(4, 33, 32, dtype=np.float16), 2 + waves(3, 2)
    ids = integers(3, 0, 1, 1, 2, 3).reshape(3, 2)
    inputs = (x, w, ids, weights, *_NO_EXTRAS)
    return Question(plan_moe, inputs, _DEFAULTS, lambda: [reference.moe_linear(x, w, ids, weights)]).on("matmul_plain")


def _sorted_pairs() -> Question:
    """Each expert has one pair, since the order of more would vary."""
    ids = np.argsort(shuffled(1, ROWS)[0]).astype(np.int32)
    tiles = np.array([(expert, expert, 1, 0) for expert in range(ROWS)])
    return Question(_plan_sorting, (ids,), None, lambda: [np.append(tiles, np.argsort(ids)), ids])


def _plan_sorting(caps: Caps, ids: Layout, *unused: object) -> Plan:
    builder, pairs = Builder("moe_linear", caps, inputs=1), ids.size
    results = builder.output(contiguous("I32", (5 * pairs,))), builder.output(contiguous("I32", (pairs,)))
    routing = sort_pairs(builder, Routing(pairs=pairs, routes=Operand(0, ids)), pairs, tile_m=16, row_multiple=1)
    for found, result in zip((routing.routes, routing.row_of_pair), results, strict=True):
        assert found
        copy(builder, found, result)
    return builder.plan


def _splits() -> Question:
    parts = waves(3, ROWS, 36)
    return Question(_plan_sum_of_splits, (parts,), None, lambda: [parts.sum(0, np.float64)])


def _plan_sum_of_splits(caps: Caps, parts: Layout, *unused: object) -> Plan:
    builder = Builder("linear", caps, inputs=1)
    sum_splits(builder, Operand(0, parts), parts.shape[0], Epilogue(builder.output(contiguous("F32", parts.shape[1:]))))
    return builder.plan


def _round_trip() -> Question:
    """Only the device can read what it has packed, so either kernel's fault is the other's too."""
    w = random_weights("Q4_K", (33, 256))
    return Question(plan_copy, (w,), "F32", lambda: [dequantize(w)])


QUESTIONS: Questions = {
    "pack": _round_trip,
    "unpack": _round_trip,
    "sum_splits": _splits,
    "narrow_weighed": _weights_across_k,
    "scale_exponents": _block_scales,
    "integer_row_sums": _two_bit_weights,
    "integer_finish": lambda: _integers(9, 512).on("integer_plain", splits=2),
    "route_experts": _sorted_pairs,
    "weigh_experts": _weighed_experts,
}
