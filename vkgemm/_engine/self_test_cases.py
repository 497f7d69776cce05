"""The small calls with which the engine finds out whether a kernel is right on this driver, and how fast it is."""

from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from vkgemm._core.caps import Caps
from vkgemm._oracle import recurrent, reference, tolerances
from vkgemm._plan.attention import backward
from vkgemm._plan.attention.arguments import parse_options
from vkgemm._plan.attention.calls import plan_attention
from vkgemm._plan.layout import contiguous
from vkgemm._plan.matmul.calls import Options, plan_linear
from vkgemm._plan.matmul.scaled import plan_scaled
from vkgemm._plan.plan import Builder, Plan
from vkgemm._plan.recurrent import delta_rule
from vkgemm._weights.samples import random_weights

ROWS = 130  # just over the usual tiles, so that a subgroup which is missing leaves a hole
SUBNORMAL = 2e-5  # in float16
BFLOAT_SUBNORMAL = 2e-39
_DEFAULTS = Options(None, "float32", None)


class Question(NamedTuple):
    planner: Callable[..., Plan]
    inputs: tuple[Any, ...]
    options: Any
    answer: Callable[[], NDArray[Any]]  # the first output
    tolerance: float = tolerances.FIRST_USE

    def error_of(self, result: NDArray[Any]) -> float:
        """Each column counts against its own size, so that large ones hide nothing."""
        answer = self.answer().reshape(-1, result.shape[-1])
        units = np.linalg.norm(answer, axis=0)
        return reference.row_error(result.reshape(answer.shape) / units, answer / units)


def question_for(kernel: str, scale: int = 1) -> Question:
    """Its edges are ragged. The work grows as the cube of `scale`, or so."""
    if kernel.startswith(backward.OP):
        return _attention_backward(scale, ml_dtypes.bfloat16 if kernel == backward.KERNELS["BF16"] else np.float16)
    if kernel.startswith("attention"):
        return _attention(scale)
    if kernel in delta_rule.KERNELS.values():
        return _delta_rule(scale)
    rows, k = ROWS * scale, 256 * scale
    if kernel.startswith("integer"):
        a, b = (_waves(height, k, dtype=np.int8, size=127) for height in (rows, rows + 1))
        one = np.ones(1, np.float32)
        return Question(plan_scaled, (a, b, one, one), _DEFAULTS, lambda: reference.linear(a, b))
    x = _waves(rows, k, dtype=np.float32)
    if kernel == "matmul_bytes":
        codes, options = random_weights("Q8_0", (rows + 1, k)), _DEFAULTS._replace(accumulate="int32")
        inputs: tuple[Any, ...] = (x, codes, *[None] * 4)
        return Question(plan_linear, inputs, options, lambda: reference.linear(x, codes), tolerances.RELAXED_SUMS)
    if kernel == "matmul_split":
        wide = _waves(rows + 1, k, dtype=np.float32)
        inputs, tolerance = (x, wide, *[None] * 4), tolerances.MEASURED_FLOAT32_PRODUCT
        return Question(plan_linear, inputs, _DEFAULTS, lambda: reference.linear(x, wide), tolerance)
    if kernel == "matmul_bfloat":  # some rows of w are subnormal, and so are their results
        sizes = np.resize([1, 1, 1, BFLOAT_SUBNORMAL], (rows + 1, 1))
        x, w = (each.astype(ml_dtypes.bfloat16) for each in (x, _waves(rows + 1, k) * sizes))
        options = _DEFAULTS._replace(out_dtype=np.float32)
        return Question(plan_linear, (x, w, *[None] * 4), options, lambda: reference.linear(x, w))
    # Some rows of w are subnormal. In others an outlier meets a zero, so the products that count are very small.
    w = _waves(k, 8 * (rows // 8 + 1)).T if kernel == "matmul_strided" else _waves(rows + 1, k)
    w[::4] *= SUBNORMAL
    x[:, :2], w[:, 0], w[1::4, 1] = (100, 0), 0, 1e4
    return Question(plan_linear, (x, w, *[None] * 4), _DEFAULTS, lambda: reference.linear(x, w))


def _attention(scale: int) -> Question:
    """The causal mask gives scores of minus infinity, and some values are subnormal."""
    queries, keys = ROWS // 2 * scale, 70 * scale
    q, k = _waves(1, 2 * scale**2, queries, 64, size=3), _waves(1, 1, keys, 64)
    v = k[:, :, ::-1].copy()
    v[..., ::4] *= 3 * SUBNORMAL
    options = parse_options(None, None, True, None, False, None)
    inputs = (q, k, v, *[None] * 6)
    return Question(plan_attention, inputs, options, lambda: reference.attention(q, k, v, causal=True)[0])


def _attention_backward(scale: int, dtype: Any) -> Question:
    dy, q, k, v = _waves(4, 1, 2 * scale**2, ROWS * scale // 2, 32, dtype=dtype)
    options, y = parse_options(None, None, True, None, False, None), reference.attention(q, k, v, causal=True)[0]

    def answer() -> NDArray[Any]:
        return np.stack(reference.attention_backward(dy, q, k, v, causal=True), 3).reshape(-1, 3 * 32)

    tolerance = tolerances.FIRST_USE + 2 * tolerances.rounding(dtype)
    return Question(_plan_gradients_side_by_side, (dy, y.astype(dtype), q, k, v), options, answer, tolerance)


def _delta_rule(scale: int) -> Question:
    """A state of 32 by 64, over a few chunks."""
    outer = (1, ROWS // 2 * scale, 2 * scale**2)
    (q, k), v = _waves(2, *outer, 32, dtype=np.float32), _waves(*outer, 64, dtype=np.float32)
    beta, state = _waves(*outer, dtype=np.float32) ** 2, _waves(1, outer[2], 32, 64, dtype=np.float32)
    operands = (q, k, v, -beta[:, ::-1] / 8, beta, state)
    return Question(
        delta_rule.plan_delta_rule,
        (*operands, None, None),
        delta_rule.Options(normalizes=True),
        lambda: recurrent.gated_delta_rule(*operands, normalize_qk=True)[0],
    )


def _plan_gradients_side_by_side(caps: Caps, *arguments: Any) -> Plan:
    """A trial reads one output."""
    builder, (*rows, size) = Builder(backward.OP, caps, inputs=5), arguments[0].shape
    joined = builder.output(contiguous(arguments[0].type, (*rows, 3 * size)))
    gradients = [joined.indexed((..., slice(first, first + size))) for first in range(0, 3 * size, size)]
    backward.add_dispatches(builder, arguments[:5], None, gradients, arguments[-1])
    return builder.plan


def _waves(*shape: int, dtype: Any = np.float16, size: int = 1) -> NDArray[Any]:
    angles = np.arange(np.prod(shape)).reshape(shape) ** 2 % 1009 + sum(shape)
    return np.asarray(size * np.sin(angles)).astype(dtype)
