"""Attention on a store, as the steps that a recording holds, and the rewrite that gives them the steps before them."""

from typing import NamedTuple, cast

from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import Argument

import vkgemm as vg
from vkgemm._backend import HeadSteps, can_rotate
from vkgemm.torch._compiler.graphs import (
    after_reshapes,
    aten,
    before_reshapes,
    calls_of,
    insert,
    is_like,
    matched,
    only_user,
    operand,
    tensor_of,
)
from vkgemm.torch._compiler.recording import opaque_step, step_behind
from vkgemm.torch._device.tensors import as_array, as_tensor, optional_array
from vkgemm.torch._fused.norms import rms_norm
from vkgemm.torch._fused.rope import rope, turn_into
from vkgemm.transformers._state.store import AttentionOptions, Store

_PARTLY_TURNED = (aten.cat.default, ["turned", (aten.slice.Tensor, "x", 3, "first", "end")], -1)


def _options(format: str, scale: float | None) -> AttentionOptions:
    """A cache of 16 bits or fewer has rounded the keys already, so an exact q would buy nothing."""
    return {"scale": scale, "path": "plain"} if format.lower() == "f32" else {"scale": scale, "qk_precision": "float16"}


@opaque_step
def attend(
    store: Store,
    layer: int,
    format: str,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    rotary_dim: int | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 0.0,
) -> Tensor:
    """q, k and v are `[b, heads, tokens, d]`, and the result `[b, tokens, heads, d]`. Shared keys come as None."""
    options = _options(format, scale)
    if window and window < store.capacity:
        options["window"] = (window - 1, 0)
    if softcap:
        options["softcap"] = softcap
    if sinks is not None:
        options["sinks"] = as_array(sinks)
    cosines, sines, q_weights, k_weights = map(optional_array, (cos, sin, q_norm, k_norm))
    steps = HeadSteps(cosines, sines, rotary_dim, q_weights, k_weights, eps)
    out = q.new_empty(len(q), q.shape[2], q.shape[1], q.shape[3])
    by_head = as_array(out).transpose(0, 2, 1, 3)
    if k is None or v is None:
        store.attend_again(layer, steps.on_queries(as_array(q)), by_head, options)
    else:
        store.attend(layer, format, as_array(q), as_array(k), as_array(v), by_head, options, steps)
    return out


@opaque_step
def attend_latent(
    store: Store,
    layer: int,
    format: str,
    queries: tuple[Tensor, Tensor],
    keys: tuple[Tensor, Tensor],
    weights: tuple[Tensor, Tensor],
    scale: float,
    turn: tuple[Tensor, Tensor, bool] | None = None,
    norm: tuple[Tensor, float] | None = None,
) -> Tensor:
    """Attention on the compressed keys themselves, with the weights that would expand them applied to q and the result.

    Queries and keys each come as the part without rope and the part with it: `[b, heads or 1, tokens, size]`. The
    weights are `[heads, latent, size]` for the keys, and `[heads, size, latent]` for the values.
    The result is `[heads, b, tokens, size]`. Rope and the latent's norm may be left to this step, which spares copies:
    `turn` is cos, sin and whether the pairs are interleaved, and `norm` the weight and epsilon.
    """
    plain, (for_keys, for_values) = queries[0].transpose(0, 1), map(as_array, weights)
    latent, width = for_keys.shape[1], for_keys.shape[1] + queries[1].shape[3]
    q, k = plain.new_empty(*plain.shape[:3], width), keys[0].new_empty(*keys[0].shape[:3], width)
    vg.matmul(as_array(plain), for_keys[:, None].transpose(0, 1, 3, 2), out=as_array(q)[..., :latent])
    q = q.transpose(0, 1)
    if norm:
        vg.rms_norm(as_array(keys[0]), as_array(norm[0]), norm[1], out=as_array(k)[..., :latent])
    else:
        as_array(k)[..., :latent] = as_array(keys[0])
    for whole, part in ((q, queries[1]), (k, keys[1])):
        if turn:
            turn_into(whole[..., latent:], part, *turn)
        else:
            as_array(whole)[..., latent:] = as_array(part)
    out = as_array(plain.new_empty(*plain.shape[:3], latent))
    by_batch, options = out.transpose(1, 0, 2, 3), _options(format, scale)
    store.attend(layer, format, as_array(q), as_array(k), None, by_batch, options, HeadSteps())
    return as_tensor(vg.matmul(out, for_values[:, None].transpose(0, 1, 3, 2)))


class _Head(NamedTuple):
    """q or k as it was before its norm and rope."""

    x: Node
    table: tuple[Argument, Argument, int]  # cos, sin and the number of elements that turn
    norm: Node | None
    is_swapped: bool  # rope came before the heads and the tokens changed places


def join_head_steps(graph: Graph) -> None:
    """Gives attention the rope of q and k, and any norms before that."""
    for node in calls_of(graph, step_behind(attend)):
        given = [each for each in node.args[3:5] if isinstance(each, Node)]
        heads = [head for each in given if (head := _head_of(each))]
        if len(heads) < len(given) or len({(each.table, each.is_swapped) for each in heads}) > 1:
            continue
        (cos, sin, turned), norms = heads[0].table, [each.norm for each in heads if each.norm]
        has_norms = len(norms) == len(heads) and len({each.args[2] for each in norms}) == 1

        def by_head(x: Argument, user: Node = node, is_swapped: bool = heads[0].is_swapped) -> Argument:
            return insert(user, None, aten.transpose.int, x, 1, 2) if is_swapped else x

        node.kwargs = {"cos": by_head(cos), "sin": by_head(sin), "rotary_dim": turned}
        for place, head in enumerate(heads):
            node.update_arg(3 + place, by_head(head.x))
            if has_norms and head.norm:
                node.kwargs = {**node.kwargs, ("q_norm", "k_norm")[place]: head.norm.args[1], "eps": head.norm.args[2]}
                head.norm.replace_all_uses_with(operand(head.norm))


def join_latent_steps(graph: Graph) -> None:
    """The same for latent attention."""
    for node in calls_of(graph, step_behind(attend_latent)):
        (plain, q), (latent, k) = cast(tuple[tuple[Node, Node], ...], node.args[3:5])
        if all(each.target is rope.op and only_user(each) and not each.args[3] for each in (q, k)) and (
            (q.args[1:3], q.kwargs) == (k.args[1:3], k.kwargs)
        ):
            node.update_kwarg("turn", (*q.args[1:3], q.kwargs.get("is_interleaved", False)))
            q, k = operand(q), operand(k)
        norm = before_reshapes(latent)
        is_norm = norm.target is rms_norm.op and norm.args[1] and after_reshapes(norm) is latent and only_user(latent)
        if is_norm and is_like(norm.args[0], norm) and tensor_of(norm).shape[-1] == tensor_of(latent).shape[-1]:
            node.update_kwarg("norm", norm.args[1:3])
            latent = insert(node, None, aten.reshape.default, norm.args[0], list(tensor_of(latent).shape))
        node.args = (*node.args[:3], (plain, q), (latent, k), *node.args[5:])


def _is_swap(node: Node) -> bool:
    return node.target is aten.transpose.int and set(node.args[1:]) == {1, 2} and bool(only_user(operand(node)))


def _head_of(given: Node) -> _Head | None:
    is_swapped = _is_swap(given)
    node = operand(given) if is_swapped else given
    found = matched(node, _PARTLY_TURNED)
    turned = cast(Node, found["turned"]) if found else node
    if turned.target is not rope.op or turned.args[3] or turned.kwargs or not (only_user(given) and only_user(turned)):
        return None
    x, cos, sin = (operand(turned, place) for place in range(3))
    size, width, table = tensor_of(node).shape[3], tensor_of(turned).shape[3], tensor_of(cos)
    if found:
        front, x = x, cast(Node, found["x"])
        is_front = (front.target, front.args) in ((aten.slice.Tensor, (x, 3, 0, width)), (aten.alias.default, (x,)))
        if not (is_front and only_user(front) and found["first"] == width and tensor_of(x).shape[3] == size):
            return None
    are_alike = (table.shape, table.dtype) == (tensor_of(sin).shape, tensor_of(sin).dtype) and table.ndim == 4
    if not (are_alike and table.shape[3] in (width, width // 2) and can_rotate(size, width)):
        return None
    norm = operand(x) if _is_swap(x) else x
    is_norm = norm.target is rms_norm.op and norm.args[1] and len(x.users) == (2 if found else 1)
    is_norm = is_norm and tensor_of(norm.args[0]).dtype == tensor_of(norm).dtype
    head = _Head(x, (_first_like(cos), _first_like(sin), width), norm if is_norm else None, is_swapped)
    return head if tensor_of(x).dtype == tensor_of(node).dtype else None


def _first_like(table: Node) -> Node:
    """A model may give q and k each a view of their own."""
    if table.target is not aten.unsqueeze.default:
        return table
    return min(each for each in operand(table).users if (each.target, each.args) == (table.target, table.args))
