"""The operations of NumPy and of the array API standard, and the operators of `Array` that stand for them."""

from vkgemm._engine.operators import FUNCTIONS
from vkgemm._ops.call import operation
from vkgemm._ops.general import elementwise, indexing, reductions
from vkgemm._ops.general.expression import apply
from vkgemm._ops.matmul import matmul

FUNCTIONS |= {
    name: each for module in (elementwise, reductions) for name, each in vars(module).items() if callable(each)
}
FUNCTIONS |= {"matmul": matmul, "gather": indexing.gather, "scatter": indexing.scatter}
# The function `add` keeps its first operand's type, where the operator promotes.
FUNCTIONS["add"] = operation(lambda a, b, out=None: apply("add", (a, b), out))
