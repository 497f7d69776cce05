"""Makes one step of all that a recorded delta-rule layer does between its projections."""

import inspect
from operator import getitem
from typing import cast

import numpy as np
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import Argument

from vkgemm.torch._compiler.graphs import (
    CAST,
    RESHAPES,
    aten,
    before_reshapes,
    calls_of,
    insert,
    matched,
    only_user,
    operand,
    tensor_of,
    value_of,
)
from vkgemm.torch._device.handles import column_order_of, in_stored_order
from vkgemm.torch._fused.linear import linear
from vkgemm.torch._fused.norms import gated_rms_norm
from vkgemm.transformers._state.recorded_states import convolution_step, delta_layer_step, delta_rule_step

# A graph calls the functions inside the opaque steps.
_CONVOLUTION, _RULE, _LAYER = map(inspect.unwrap, (convolution_step, delta_rule_step, delta_layer_step))
_CONVOLVED = (_CONVOLUTION, "store", "layer", "x", "conv_weight", "conv_bias", "activation")
_PARTS = (
    aten.split_with_sizes.default,
    (aten.transpose.int, (aten.transpose.int, _CONVOLVED, -2, -1), 1, 2),
    "sizes",
    -1,
)
_HEADS = [(aten.view.default, (getitem, _PARTS, place), f"shape_{place}") for place in range(3)]
_LOG_DECAY = (aten.mul.Tensor, "rate", (aten.softplus.default, (aten.add.Tensor, "a", "dt_bias")))
_WHOLE = (_RULE, "store", "layer", *_HEADS, _LOG_DECAY, (aten.sigmoid.default, "b"), True)


def _drop_splits_for_drafts(graph: Graph) -> None:
    """transformers splits a draft's tokens off a prompt, and joins the answers again. Here there are none."""
    for rule in calls_of(graph, _RULE):
        for each in rule.all_input_nodes:
            if each.target is aten.slice.Tensor and tensor_of(each).shape == tensor_of(each.args[0]).shape:
                each.replace_all_uses_with(operand(each))
        if (user := only_user(rule)) and matched(user, (aten.cat.default, ["answers"], 1)):
            user.replace_all_uses_with(rule)


def join_delta_layers(graph: Graph) -> None:
    _drop_splits_for_drafts(graph)
    graph.eliminate_dead_code()
    for rule in calls_of(graph, _RULE):
        found, norm = matched(rule, _WHOLE), _user_past_reshapes(rule)
        if not (found and norm and norm.target is gated_rms_norm.op and len(cast(list[int], found["sizes"])) == 3):
            continue
        answers, z, norm_weight, eps, width, gate_first, dtype = norm.args
        a, rate, dt_bias = _before_cast(found["a"]), found["rate"], found["dt_bias"]
        (*_, key_heads, dk), (*outer, heads, dv) = tensor_of(rule.args[2]).shape, tensor_of(rule).shape
        shapes = [tuple(getattr(value_of(each), "shape", ())) for each in (a, found["b"], rate, dt_bias, norm_weight)]
        gate = before_reshapes(cast(Node, z))
        is_usual = found["activation"] == "silu" and not gate_first and width == dv and tensor_of(gate).dtype == dtype
        has_shapes = shapes == [(*outer, heads)] * 2 + [(heads,), (heads,), (dv,)]
        if not (is_usual and has_shapes and before_reshapes(cast(Node, answers)) is rule):
            continue
        layer = insert(
            norm,
            None,
            _LAYER,
            *(
                found["store"],
                found["layer"],
                found["x"],
                gate,
                a,
                found["b"],
                found["conv_weight"],
                found["conv_bias"],
            ),
            *(rate, dt_bias, norm_weight, dk, eps, _follow_weights(norm, key_heads, heads)),
        )
        norm.replace_all_uses_with(insert(norm, tensor_of(norm), aten.view.default, layer, list(tensor_of(norm).shape)))
        # Opaque steps are never dropped as dead code, so these go by hand, the last first.
        replaced = found.steps | {norm, *_reshapes_after(rule)}
        for node in [each for each in reversed(graph.nodes) if each in replaced]:
            graph.erase_node(node)


def _before_cast(x: Argument) -> Argument:
    found = matched(x, (CAST, "x")) if isinstance(x, Node) else None
    return found["x"] if found else x


def _reshapes_after(node: Node) -> list[Node]:
    user = only_user(node)
    return [user, *_reshapes_after(user)] if user and user.target in RESHAPES else []


def _user_past_reshapes(node: Node) -> Node | None:
    return only_user([node, *_reshapes_after(node)][-1])


def _follow_weights(norm: Node, key_heads: int, heads: int) -> Node | bool:
    """Whether the layer transposes its heads. It does if the next product's weights are stored so, as in GGUF files.

    That product then needs no gather. Only a run of the graph sees the weights.
    """
    product = _user_past_reshapes(norm)
    if not (product and product.target is linear.op and product.args[4:5] and product.args[4]):
        return False
    handle = operand(product, 1)
    if before_reshapes(operand(product)) is not norm or handle.op != "placeholder" or any(product.args[5:7]):
        return False
    transposes = insert(norm, None, _has_transposed_heads, handle, key_heads, heads)
    product.update_arg(1, insert(product, tensor_of(handle), _weights_for, handle, transposes))
    return transposes


def _has_transposed_heads(handle: Tensor, key_heads: int, heads: int) -> bool:
    order = column_order_of(handle)
    if order is None or len(order) % heads:
        return False
    return np.array_equal(
        order, np.arange(len(order)).reshape(key_heads, heads // key_heads, -1).swapaxes(0, 1).ravel()
    )


def _weights_for(handle: Tensor, transposes: bool) -> Tensor:
    return in_stored_order(handle) if transposes else handle
