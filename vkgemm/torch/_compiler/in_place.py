"""Tracing turns a write to a KV cache into a new cache, and a copy of that over the old one. This undoes that."""

from torch.fx import Graph

from vkgemm.torch._compat import Kernel, leaves, operator
from vkgemm.torch._compiler.graphs import aten, calls_of, is_given_out, operand

_IN_PLACE: dict[object, Kernel] = {
    operator(name): operator(f"{name}_") for name in ("index_put", "index_copy", "index_add")
}


def write_in_place(graph: Graph) -> None:
    for copy in calls_of(graph, aten.copy_.default):
        target, new = operand(copy, 0), operand(copy, 1)
        if new.target not in _IN_PLACE or new.args[0] is not target or copy.users or is_given_out(new):
            continue
        if set(target.users) == {new, copy} and sum(each is target for each in leaves(new.args)) == 1:
            new.target = _IN_PLACE[new.target]
            graph.erase_node(copy)
