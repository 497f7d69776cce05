"""Questions for the kernels in shaders/general/."""

import numpy as np

from vkgemm._engine.self_test_cases.question import ROWS, Question, Questions, integers, shuffled, waves
from vkgemm._oracle import general
from vkgemm._plan.general.chain import Step
from vkgemm._plan.general.fused import plan_chain
from vkgemm._plan.general.indexed import Indexing, plan_gather
from vkgemm._plan.general.normalize import plan_layer_norm, plan_norm_backward, plan_softmax
from vkgemm._plan.general.operations import signature
from vkgemm._plan.general.sort import Sorting, plan_sort
from vkgemm._plan.general.totals import Total, plan_reduce, plan_scan
from vkgemm._plan.general.walk import MOST_INPUTS

LINE = 1001  # several subgroups share it, and the last is not full


def _chain() -> Question:
    """tanh(x * y) + n, with two widths of float, integers, and a broadcast."""
    x, y, n = waves(9, ROWS), waves(ROWS, dtype=np.float16, size=3), np.arange(9, dtype=np.int32)[:, None]
    steps = (
        Step(signature("multiply", ("F32", "F16")), (0, 1)),
        Step(signature("tanh", ("F32",)), (MOST_INPUTS,)),
        Step(signature("cast", ("I32",))._replace(result="F32"), (2,)),
        Step(signature("add", ("F32", "F32")), (MOST_INPUTS + 1, MOST_INPUTS + 2)),
    )
    return Question(plan_chain, (x, y, n), steps, lambda: [np.tanh(x * y) + n])


def _gather() -> Question:
    x, indices = waves(20, ROWS), integers(3, -1, 0, 3, 7)
    return Question(plan_gather, (x, indices), Indexing((0,), 0), lambda: [x[indices]])


def _sum() -> Question:
    x = waves(3, 5, LINE) + 1
    return Question(plan_reduce, (x,), Total("sum", (2,)), lambda: [x.sum(2, np.float64)])


def _running_sum() -> Question:
    x = waves(5, LINE) + 2
    return Question(plan_scan, (x,), Total("cumulative_sum", (1,)), lambda: [x.cumsum(1, np.float64)])


def _softmax() -> Question:
    x = waves(5, LINE, size=3)
    return Question(plan_softmax, (x,), ("softmax", 1), lambda: [general.softmax(x)])


def _layer_norm() -> Question:
    x, (weight, bias) = waves(5, LINE) + 1, waves(2, LINE) + 2
    return Question(plan_layer_norm, (x, weight, bias), (1e-5, False), lambda: [general.layer_norm(x, weight, bias)])


def _norm_backward() -> Question:
    dy, x, weight = shuffled(5, LINE) / LINE, waves(5, LINE) + 1, waves(LINE) + 2
    return Question(
        plan_norm_backward,
        (dy.astype(np.float32), x, weight, None, None),
        (1e-5, True),
        lambda: [*general.norm_backward(dy, x, weight, 1e-5, is_centred=False)],
    )


def _sort() -> Question:
    x = shuffled(5, ROWS) - 4
    return Question(plan_sort, (x,), Sorting("sort", 1, False, ROWS), lambda: [np.sort(x), np.argsort(x)])


QUESTIONS: Questions = {
    "chain": _chain,
    "indexed": _gather,
    "reduce": _sum,
    "scan": _running_sum,
    "softmax": _softmax,
    "layer_norm": _layer_norm,
    "norm_backward": _norm_backward,
    "sort": _sort,
}
