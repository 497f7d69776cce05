"""Makes one product of those that share an input, and gives a product the steps before and after it."""

import itertools
from operator import getitem
from typing import Any

import vkgemm as vg
from vkgemm.torch._compiler.graphs import (
    RESHAPES,
    are_floats,
    aten,
    before_reshapes,
    is_given_out,
    is_same,
    matched,
    only_user,
    replace,
    value_of,
)
from vkgemm.torch._compiler.layers import rms_norm
from vkgemm.torch._device.tensors import DTYPES, as_array, as_tensor
from vkgemm.torch._dispatch.runners import operands_of
from vkgemm.torch._quantization.joined import side_by_side, weights_side_by_side
from vkgemm.torch._quantization.tensor import product as quantized_product
from vkgemm.torch._quantization.tensor import weights_of

MOST_JOINED = 4  # so that a joined result is never many times the size of those that the model asked for
_ACTIVATIONS = {aten.relu.default: "relu", aten.gelu.default: "gelu", aten.silu.default: "silu"}
_GATED = (aten.mul.Tensor, (aten.silu.default, "gate"), "up")


def _linear(x: Any, weight: Any, bias: Any, size: Any = None, *, dtype: Any, **options: Any) -> Any:
    """The weight is `[k, n]`, or the handle of quantized ones."""
    y = _multiplied(x, weights_of(weight) if weight.ndim == 1 else as_array(weight).T, bias, dtype, options)
    return y if size is None else y.view(size)


def _multiplied(x: Any, weights: vg.Array, bias: Any, dtype: Any, options: dict[str, Any]) -> Any:
    """x, the gate and the residual may have any shape with the right elements."""
    columns, depth = weights.shape
    widths = {"gate": depth, "residual": columns}
    options = options | {name: options[name].reshape(-1, width) for name, width in widths.items() if name in options}
    x, bias = as_array(x.reshape(-1, depth)), None if bias is None else as_array(bias)
    return as_tensor(vg.linear(x, weights, bias, out_dtype=DTYPES[dtype], **operands_of(options)))


def _joined_linear(x: Any, weights: list[Any], biases: list[Any], *, dtype: Any, **options: Any) -> Any:
    """The weights are `[n, k]`, or handles."""
    if weights[0].ndim == 1:
        whole, parts = weights_side_by_side(weights), list(map(weights_of, weights))
    else:
        dense = side_by_side(weights)
        whole, parts = None if dense is None else as_array(dense), list(map(as_array, weights))
    bias = side_by_side(biases) if biases else None
    if whole is None or (biases and bias is None):
        return [_multiplied(x, each, bias, dtype, options) for each, bias in itertools.zip_longest(parts, biases)]
    return _multiplied(x, whole, bias, dtype, options).split(list(map(len, parts)), 1)


def _find_products(graph: Any) -> None:
    for node in [each for each in graph.nodes if each.target in (aten.mm.default, aten.addmm.default)]:
        *bias, x, weight = node.args
        is_plain = not node.kwargs and all(is_same(value_of(each).shape, value_of(node).shape[1:]) for each in bias)
        if is_plain and are_floats(node, *node.args) and len({value_of(each).dtype for each in node.args}) == 1:
            replace(node, _linear, x, weight, bias[0] if bias else None, dtype=value_of(node).dtype)
    for node in graph.find_nodes(op="call_function", target=quantized_product):
        x, handle, bias, _, is_linear, format = node.args
        if is_linear and value_of(x).ndim == 2 and are_floats(node, x):
            replace(node, _linear, x, handle, bias, dtype=value_of(node).dtype).meta["format"] = format


def _join_siblings(graph: Any) -> None:
    """Such as q, k and v. Each result then has gaps between its rows, which the trace did not foresee."""
    if any("as_strided" in str(node.target) for node in graph.nodes):
        return
    families: dict[Any, dict[Any, Any]] = {}
    for node in graph.find_nodes(op="call_function", target=_linear):
        x, weight, bias = node.args
        stored = weight.args[0] if weight.target is aten.t.default else "format" in node.meta and weight
        if stored and all(each.op == "placeholder" for each in (stored, bias) if each) and not is_given_out(node):
            likeness = (before_reshapes(x), str(value_of(x).shape[1]), bias is None, node.meta.get("format"))
            families.setdefault(likeness, {})[node] = stored
    for family in [each for each in families.values() if 1 < len(each) <= MOST_JOINED]:
        nodes, biases = list(family), [each.args[2] for each in family if each.args[2]]
        with graph.inserting_before(nodes[0]):
            joined = graph.call_function(
                _joined_linear, (nodes[0].args[0], [*family.values()], biases), nodes[0].kwargs
            )
        for place, node in enumerate(nodes):
            replace(node, getitem, joined, place)
    for node in graph.nodes:
        if node.target in RESHAPES:
            node.target = aten.reshape.default  # which copies where it must


def _join_earlier_steps(graph: Any) -> None:
    """A norm or a gate."""
    for product in [each for each in graph.nodes if each.target in (_linear, _joined_linear)]:
        steps = [product.args[0]]
        while steps[-1].target in RESHAPES:
            steps.append(steps[-1].args[0])
        source = steps[-1]
        if not all(map(only_user, steps)):
            continue
        if source.target is rms_norm and is_same(value_of(source).shape[-1], value_of(steps[0]).shape[1]):
            x, weight, eps, _ = source.args
            product.args, product.kwargs = (x, *product.args[1:]), {**product.kwargs, "norm": weight, "norm_eps": eps}
        elif (found := matched(source, _GATED)) and all(_is_like(each, source) for each in found.values()):
            product.args, product.kwargs = (found["up"], *product.args[1:]), {**product.kwargs, "gate": found["gate"]}


def _join_later_steps(graph: Any) -> None:
    """An activation, a residual, or both."""
    for product in graph.find_nodes(op="call_function", target=_linear):
        steps, options = _with_reshapes([product]), dict(product.kwargs)
        if (user := only_user(steps[-1])) and user.target in _ACTIVATIONS and not user.kwargs:
            steps, options["activation"] = _with_reshapes([*steps, user]), _ACTIVATIONS[user.target]
        if (user := only_user(steps[-1])) and user.target is aten.add.Tensor and not user.kwargs and user.users:
            other = user.args[user.args[0] is steps[-1]]
            if other is not steps[-1] and _is_like(other, user) and _is_like(steps[-1], user):
                steps, options["residual"] = [*steps, user], other
        if len(options) > len(product.kwargs) and value_of(steps[-1]).is_contiguous():
            size = next((each.args[1] for each in reversed(steps) if each.target in RESHAPES), None)
            replace(steps[-1], _linear, *product.args, size, **options)


def _with_reshapes(steps: list[Any]) -> list[Any]:
    user = only_user(steps[-1])
    return _with_reshapes([*steps, user]) if user and user.target in RESHAPES else steps


def _is_like(node: Any, other: Any) -> bool:
    ours, theirs = value_of(node), value_of(other)
    return are_floats(node) and ours.dtype == theirs.dtype and is_same(ours.shape, theirs.shape)


REWRITES = (_find_products, _join_siblings, _join_earlier_steps, _join_later_steps)
