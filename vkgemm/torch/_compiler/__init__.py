"""The backend "vkgemm" of `torch.compile`, and the recording of one ordinary run. Both share the rewrites."""

from collections.abc import Sequence

from torch.fx import GraphModule

from vkgemm.torch._compat import GraphRunner, Kernel, core_decompositions, offer_compiler, traced_by_autograd
from vkgemm.torch._compiler.aliasing import guard_against_aliases
from vkgemm.torch._compiler.fusion import fuse
from vkgemm.torch._compiler.replay import Replayer, is_repeatable
from vkgemm.torch._ops import is_in_a_table


def register_compiler() -> None:
    offer_compiler("vkgemm", _compile)


def _compile(graph: GraphModule, example_inputs: Sequence[object]) -> Kernel:
    # Decompositions bring out the elementwise steps, which then join their neighbours.
    steps = {op: each for op, each in core_decompositions().items() if not op.is_view and not is_in_a_table(op)}
    return guard_against_aliases(graph, traced_by_autograd(graph, example_inputs, _for_training, _for_inference, steps))


def _for_training(module: GraphModule) -> GraphRunner:
    """A training graph is not replayed, since that would keep a second copy of all that it saves."""
    fuse(module)
    return lambda inputs: module(*inputs)


def _for_inference(module: GraphModule) -> GraphRunner:
    run: GraphRunner = Replayer(module) if is_repeatable(module.graph) else lambda inputs: module(*inputs)
    fuse(module)
    return run
