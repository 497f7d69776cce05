"""Makes one dispatch of a router: the softmax over each token's largest logits, however a model writes it."""

from operator import getitem

import torch
from torch.fx import Graph, Node
from torch.fx.node import Argument

from vkgemm.torch._compat import operator
from vkgemm.torch._compiler.graphs import (
    CAST,
    are_floats,
    aten,
    calls_of,
    insert,
    is_given_out,
    matched,
    only_user,
    operand,
    tensor_of,
)
from vkgemm.torch._fused.experts import MOST_CHOSEN, route

_SOFTMAX = operator("_softmax")
_NORMALIZED = (aten.div.Tensor, "top", (aten.sum.dim_IntList, "top", ["axis"], True))


def join_routers(graph: Graph) -> None:
    for topk in calls_of(graph, aten.topk.default):
        scores, count, *options = topk.args
        parts = {each.args[1]: each for each in topk.users if each.target is getitem}
        is_plain = not topk.kwargs and _is_last_axis(options[0] if options else -1, scores) and all(options[1:2])
        if not (
            is_plain and len(parts) == len(topk.users) == 2 and isinstance(count, int) and 0 < count <= MOST_CHOSEN
        ):
            continue
        if are_floats(scores) and (found := _logits_and_shares(operand(topk), parts[0])):
            logits, shares = found
            routed = insert(topk, None, route.op, logits, count)
            for place, (old, dtype) in enumerate(((shares, torch.float32), (parts[1], torch.int32))):
                _substitute(old, insert(topk, None, getitem, routed, place), dtype, topk)


def _is_last_axis(axis: Argument, x: Argument) -> bool:
    return tensor_of(x).ndim > 0 and axis in (-1, tensor_of(x).ndim - 1)


def _is_softmax(node: Node | None) -> bool:
    return bool(node and node.target is _SOFTMAX and _is_last_axis(node.args[1], node))


def _logits_and_shares(scores: Node, top: Node) -> tuple[Node, Node] | None:
    if (shares := only_user(top)) and _is_softmax(shares):
        return scores, shares
    # Dividing by their sum cancels the softmax over all. In 16 bits, its rounding would make ties of its own.
    if _is_softmax(scores) and tensor_of(scores).dtype == torch.float32 and only_user(scores) and len(top.users) == 2:
        for shares in top.users:
            if (found := matched(shares, _NORMALIZED)) and found["top"] is top and _is_last_axis(found["axis"], top):
                return operand(scores), shares
    return None


def _substitute(old: Node, new: Node, dtype: torch.dtype, before: Node) -> None:
    """Gives a node's users a result of the router, which has this dtype. A cast to that one is dropped."""
    wanted = tensor_of(old)
    new.meta["val"] = wanted if wanted.dtype == dtype else None
    for user in list(old.users):
        is_cast = user.target is CAST and (tensor_of(user).dtype, tensor_of(user).device) == (dtype, wanted.device)
        if is_cast and not is_given_out(user):
            new.meta["val"] = tensor_of(user)
            user.replace_all_uses_with(new)
    old.replace_all_uses_with(new if wanted.dtype == dtype else insert(before, wanted, CAST, new, dtype=wanted.dtype))
