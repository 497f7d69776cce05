"""The rewrites of a traced graph, in their order."""

from collections.abc import Callable, Sequence

from torch.fx import Graph, GraphModule

from vkgemm.torch._compiler import chains, images, in_place, layers, products, random_state, residuals, routers

Rewrite = Callable[[Graph], None]


def fuse(module: GraphModule, own_rewrites: Sequence[Rewrite] = ()) -> None:
    """The caller's own rewrites see the fused norms and rope."""
    for rewrite in (
        *layers.REWRITES,
        *own_rewrites,
        routers.join_routers,
        routers.skip_routers,
        *products.REWRITES,
        *residuals.REWRITES,
        *images.REWRITES,
        chains.join_chains,
    ):
        rewrite(module.graph)
        # By itself it asks every node whether it is pure, which is slow.
        module.graph.eliminate_dead_code(lambda node: bool(node.users) or node.is_impure(impure_random=False))
    random_state.keep_random_state(module.graph)
    in_place.write_in_place(module.graph)  # last, since the others may move a step
    module.recompile()
