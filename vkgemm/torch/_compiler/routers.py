"""Makes one dispatch of a router: scores, the choice of the best and their weights, however a model writes them."""

import math
from operator import getitem
from typing import NamedTuple, cast

import torch
from torch.fx import Graph, Node
from torch.fx.node import Argument

from vkgemm._backend import MOST_EXPERTS
from vkgemm.torch._compat import is_same, operator
from vkgemm.torch._compiler.graphs import (
    CAST,
    RESHAPES,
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
from vkgemm.torch._fused.experts import experts as routed_product
from vkgemm.torch._fused.experts import route

_SOFTMAX = operator("_softmax")
_SUM = (aten.sum.dim_IntList, "top", ["axis"], True)
_NORMALIZED = [(aten.div.Tensor, "top", _SUM), (aten.div.Tensor, "top", (aten.add.Tensor, _SUM, "eps"))]


class _Choice(NamedTuple):
    """What the last `topk` chooses by."""

    logits: Node
    scores: Node
    options: dict[str, Argument]  # of `route`


def join_routers(graph: Graph) -> None:
    for topk in calls_of(graph, aten.topk.default):
        parts, count = {each.args[1]: each for each in topk.users if each.target is getitem}, _count_of(topk)
        if not (
            count and 1 in parts and len(parts) == len(topk.users) and (choice := _choice_of(operand(topk), count))
        ):
            continue
        top = _chosen_scores(choice, topk, parts)
        if top and (found := _weights_from(top, choice)):
            weights, options = found
            if scaled := _scaled_by_expert(weights, parts[1], topk):
                weights, options["expert_scales"] = scaled
            routed = insert(topk, None, route.op, choice.logits, count, **choice.options | options)
            for place, (old, dtype) in enumerate(((weights, torch.float32), (parts[1], torch.int32))):
                _substitute(old, insert(topk, None, getitem, routed, place), dtype, topk)


def skip_routers(graph: Graph) -> None:
    """One token's first product of experts finds them from the logits itself, and so runs beside the router."""
    for product in calls_of(graph, routed_product.op):
        ids = operand(product, 3)
        if product.args[4] is None and _is_part(ids, 1) and (router := operand(ids)).target is route.op:
            logits, count = router.args
            goes_by_logits = "bias" not in router.kwargs and "groups" not in router.kwargs
            if goes_by_logits and is_same(tensor_of(logits).shape[:-1], (1,)):
                product.update_arg(3, logits)
                product.update_kwarg("top", count)


def _count_of(topk: Argument) -> int:
    """0 unless it takes the largest along the last axis."""
    if not isinstance(topk, Node) or topk.target is not aten.topk.default:
        return 0
    scores, count, *options = topk.args
    is_plain = not topk.kwargs and _is_last_axis(options[0] if options else -1, scores) and all(options[1:2])
    return count if is_plain and isinstance(count, int) else 0


def _is_last_axis(axis: Argument, x: Argument) -> bool:
    return tensor_of(x).ndim > 0 and axis in (-1, tensor_of(x).ndim - 1)


def _is_softmax(node: Node | None) -> bool:
    return bool(node and node.target is _SOFTMAX and _is_last_axis(node.args[1], node))


def _choice_of(node: Node, count: int) -> _Choice | None:
    experts = tensor_of(node).shape[-1]
    if not (are_floats(node) and isinstance(experts, int) and experts <= MOST_EXPERTS):
        return None
    options, filler = dict[str, Argument](), -math.inf
    if node.target is aten.masked_fill.Scalar and (groups := _groups_of(operand(node, 1), operand(node))):
        options, filler, node = {**groups}, cast(float, node.args[2]), operand(node)
        if count > experts // groups["groups"] * groups["top_groups"]:
            return None
    if node.target is aten.add.Tensor and not node.kwargs and are_floats(*node.args):
        scores, bias = operand(node), operand(node, 1)
        if (
            _scoring_of(scores)
            and is_same(tensor_of(bias).shape, (experts,))
            and tensor_of(node).dtype == torch.float32
        ):
            options["bias"], node = bias, scores
    scoring = _scoring_of(node)
    # Scores are never negative, so without a bias a zero hides an expert as well.
    if filler != -math.inf and (filler or "bias" in options or not scoring):
        return None
    if scoring:
        return _Choice(operand(node), node, {**options, "scoring": scoring})
    return None if options else _Choice(node, node, {})


def _scoring_of(node: Node) -> str | None:
    """Only in float32. In 16 bits, the scores' rounding would make ties of its own."""
    scoring = "softmax" if _is_softmax(node) else "sigmoid" if node.target is aten.sigmoid.default else None
    return scoring if scoring and tensor_of(node).dtype == torch.float32 and are_floats(node.args[0]) else None


def _groups_of(hidden: Node, choice: Node) -> dict[str, int] | None:
    """From the mask of the experts that lie outside the best groups."""
    if hidden.target is not aten.bitwise_not.default or tensor_of(choice).ndim != 2:
        return None
    marks, spreads = operand(hidden), list[object]()
    while marks.target in (CAST, aten.clone.default, aten.expand.default, aten.unsqueeze.default, *RESHAPES):
        spreads += [tuple(tensor_of(marks).shape)] * (marks.target in (aten.expand.default, aten.unsqueeze.default))
        marks = operand(marks)
    if marks.target is not aten.scatter.value or operand(marks).target is not aten.zeros_like.default:
        return None
    (tokens, experts), (_, axis, chosen, mark), groups = tensor_of(choice).shape, marks.args, tensor_of(marks).shape[-1]
    in_groups = (tokens, groups, experts // groups)
    if spreads != [in_groups, (tokens, groups, 1)] or axis not in (1, -1) or mark != 1 or not _is_part(chosen, 1):
        return None
    best_groups = operand(cast(Node, chosen))
    if not _count_of(best_groups):
        return None
    values, top = operand(best_groups), 1
    if values.target is aten.sum.dim_IntList and values.args[1:] == ([-1],):
        values, top = operand(values), 2
    if not _is_part(values, 0):
        return None
    finder = operand(values)
    is_found = _count_of(finder) == 2 if top == 2 else finder.target is aten.max.dim and finder.args[1:] == (-1,)
    if not is_found or operand(finder).target not in RESHAPES or operand(operand(finder)) is not choice:
        return None
    found = {"groups": groups, "top_groups": _count_of(best_groups), "group_top": top}
    return found if is_same(tensor_of(operand(finder)).shape, in_groups) else None


def _is_part(node: Argument, place: int) -> bool:
    return isinstance(node, Node) and node.target is getitem and node.args[1:] == (place,)


def _chosen_scores(choice: _Choice, topk: Node, parts: dict[Argument, Node]) -> Node | None:
    if 0 in parts and parts[0].users:
        return None if "bias" in choice.options else parts[0]
    for user in parts[1].users:
        is_gather = user.target is aten.gather.default and user.args[0] is choice.scores and len(user.args) == 3
        if is_gather and _is_last_axis(user.args[1], choice.scores):
            return user
    return None


def _weights_from(top: Node, choice: _Choice) -> tuple[Node, dict[str, Argument]] | None:
    """The last step that the router's kernel can do, and the options that it takes."""
    options: dict[str, Argument] = {"normalize": False}
    if choice.scores is choice.logits:
        shares = only_user(top)
        if not (shares and _is_softmax(shares)):
            return None
        top, options = shares, {}
    for user in top.users if options and len(top.users) == 2 else ():
        found = matched(user, *_NORMALIZED)
        eps = found.names.get("eps", 0.0) if found else None
        if found and found["top"] is top and _is_last_axis(found["axis"], top) and isinstance(eps, float) and eps >= 0:
            top, options = user, {"eps": eps}
            break
    scaled = only_user(top)
    if scaled and scaled.target is aten.mul.Tensor and isinstance(scale := scaled.args[1], int | float):
        return (scaled, options | {"scale": float(scale)}) if abs(scale) < 1e38 else (top, options)
    return top, options


def _scaled_by_expert(weights: Node, ids: Node, topk: Node) -> tuple[Node, Node] | None:
    """`weights * scales[ids]`, and the scales. Left alone, it would check ids that cannot be out of range."""
    user = only_user(weights)
    found = user and matched(user, (aten.mul.Tensor, "weights", (aten.index.Tensor, "scales", ["ids"])))
    if not (user and found and found["weights"] is weights and found["ids"] is ids and are_floats(found["scales"])):
        return None
    scales = cast(Node, found["scales"])
    has_one_each = is_same(tensor_of(scales).shape, tensor_of(topk.args[0]).shape[-1:])
    return (user, scales) if has_one_each and scales < topk else None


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
