"""The backend "vkgemm" of `torch.compile`."""

from typing import Any

from vkgemm.torch._compat import Kernel, core_decompositions, offer_compiler
from vkgemm.torch._compiler.fusion import fuse
from vkgemm.torch._compiler.replay import Replayer, is_repeatable
from vkgemm.torch._dispatch.registry import is_in_a_table


def register_compiler() -> None:
    offer_compiler("vkgemm", _lowered, _lowered_for_inference, _decompositions)


def _decompositions() -> dict[Any, Kernel]:
    """They bring out the elementwise steps, which then join their neighbours."""
    return {op: steps for op, steps in core_decompositions().items() if not op.is_view and not is_in_a_table(op)}


def _lowered(module: Any) -> Kernel:
    """A training graph is not replayed, since that would keep a second copy of all that it saves."""
    fuse(module)
    return lambda inputs: module(*inputs)


def _lowered_for_inference(module: Any) -> Kernel:
    run = Replayer(module) if is_repeatable(module.graph) else lambda inputs: module(*inputs)
    fuse(module)
    return run
