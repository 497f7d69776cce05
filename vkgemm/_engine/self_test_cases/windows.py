"""Questions for the kernels on images."""

from vkgemm._engine.self_test_cases.question import Question, Questions, waves
from vkgemm._oracle import windows
from vkgemm._plan.general.group_norm import Grouping, plan_group_norm
from vkgemm._plan.matmul.patches import Window
from vkgemm._plan.windows.conv import ConvOptions, plan_conv
from vkgemm._plan.windows.resize import Resizing, plan_resize
from vkgemm._plan.windows.sliding import Mode, Pooling, plan_pool_backward

SHAPE = (2, 6, 9, 13)


def _depthwise() -> Question:
    x, w, options = waves(*SHAPE), waves(6, 1, 3, 3), ConvOptions((1,), (1,), (1,), 6, False)
    return Question(plan_conv, (x, w, None), options, lambda: [windows.conv(x, w, groups=6, padding=1)])


def _unpool() -> Question:
    dy, pooling = waves(2, 6, 5, 7), Pooling("avg_pool", Mode.AVERAGES, Window((3,), (2,), (1,), (1,)))
    matrices = [each.T for each in windows.averaging(SHAPE[2:], windows.Windows((3, 3), 2, 1), False, True)]
    return Question(plan_pool_backward, (dy, None), (pooling, SHAPE), lambda: [windows.along_each_axis(dy, matrices)])


def _resize() -> Question:
    x, matrices = waves(*SHAPE), windows.resizing(SHAPE[2:], (14, 11), "linear")
    return Question(
        plan_resize, (x,), Resizing((14, 11), "linear", False), lambda: [windows.along_each_axis(x, matrices)]
    )


def _group_norm() -> Question:
    x, (weight, bias) = waves(*SHAPE) + 1, waves(2, 6) + 2
    return Question(
        plan_group_norm, (x, weight, bias), Grouping(2, 1e-5), lambda: windows.group_norm(x, 2, weight, bias)[:1]
    )


QUESTIONS: Questions = {"slide": _depthwise, "unpool": _unpool, "resize": _resize, "group_norm": _group_norm}
