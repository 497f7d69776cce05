"""The small calls with which the engine finds out whether a kernel is right on this driver, and how fast it is."""

from vkgemm._engine.self_test_cases import attention, general, products, recurrent, rowwise, windows
from vkgemm._engine.self_test_cases.question import Question
from vkgemm._plan.attention import backward
from vkgemm._plan.recurrent import delta_rule

# Passes that only prepare the operands of a chosen kernel. Its question runs them too, and it takes the blame.
PREPARING = frozenset({"narrow_rows", "delta_split", "delta_solve"})
# These give no result to a caller. They measure a device's rates, or find a lane order that is then checked.
PROBING = frozenset({"ceiling_read", "ceiling_float", "ceiling_matrix", "find_lanes"})
# The kernels that a planner does not choose among others.
QUESTIONS = products.QUESTIONS | attention.QUESTIONS | recurrent.QUESTIONS | rowwise.QUESTIONS | general.QUESTIONS
QUESTIONS |= windows.QUESTIONS


def question_for(kernel: str, scale: int = 1) -> Question:
    """Its edges are ragged. For a kernel that is chosen among others, the work grows as the cube of `scale`, or so."""
    if kernel in QUESTIONS:
        return QUESTIONS[kernel]()
    if kernel.startswith(backward.OP):
        question = attention.gradients(kernel, scale)
    elif kernel.startswith("attention"):
        question = attention.causal(scale)
    elif kernel in delta_rule.KERNELS.values():
        question = recurrent.delta_rule(scale)
    else:
        question = products.product(kernel, scale)
    return question.on(kernel)
