"""The rewrites of a traced graph, in their order."""

from torch.fx import GraphModule

from vkgemm.torch._compiler import chains, in_place, layers, products, random_state, routers, schedule


def fuse(module: GraphModule) -> None:
    for rewrite in (*layers.REWRITES, routers.join_routers, *products.REWRITES, chains.join_chains):
        rewrite(module.graph)
        module.graph.eliminate_dead_code()
    schedule.hoist_steps_on_weights(module.graph)
    random_state.keep_random_state(module.graph)
    in_place.write_in_place(module.graph)  # last, since the others may move a step
    module.recompile()
