"""The rewrites of a traced graph, in their order."""

from typing import Any

from vkgemm.torch._compiler import chains, in_place, layers, products


def fuse(module: Any) -> None:
    for rewrite in (*layers.REWRITES, *products.REWRITES, chains.join_chains):
        rewrite(module.graph)
        module.graph.eliminate_dead_code()
    in_place.write_in_place(module.graph)  # last, since the others may move a step
    module.recompile()
