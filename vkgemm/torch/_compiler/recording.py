"""Makes a fused graph from one ordinary run, in a fraction of the time that `torch.compile` takes.

The graph has that run's sizes and Python numbers, and nothing guards them: that is the caller's job.
"""

import functools
import inspect
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from operator import getitem
from typing import ParamSpec, TypeVar, cast

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import Argument

from vkgemm.torch._compat import (
    DispatchMode,
    Kernel,
    OpOverload,
    Wrapper,
    has_side_effect,
    leaves,
    map_tree,
    operator,
    schema_of,
    split_graph,
    without_modes,
)
from vkgemm.torch._compiler.crossings import share_crossings
from vkgemm.torch._compiler.folding import Folds
from vkgemm.torch._compiler.fusion import Rewrite, fuse
from vkgemm.torch._compiler.graphs import RESHAPES
from vkgemm.torch._device.errors import require
from vkgemm.torch._device.tensors import is_ours
from vkgemm.torch._dispatch.fallback import this_thread
from vkgemm.torch._dispatch.signatures import Args, Kwargs, Signature, tensors_in

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_thread = threading.local()
_COUNTING = set(map(operator, ("nonzero", "masked_select", "index.Tensor", "index_put", "index_put_")))
_COPIES = set(map(operator, ("_to_copy", "copy_")))


def opaque_step(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes a recording hold a function as one step, which is never dropped. It may write to what is not a tensor."""
    has_side_effect(function)

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not (recorder := getattr(_thread, "recorder", None)):
            return function(*args, **kwargs)
        with without_modes():
            return cast(Result, recorder.step(function, args, kwargs))

    return call


def _without_counts(op: OpOverload, args: Args) -> tuple[OpOverload, Args]:
    """An operator that picks by a mask waits for the number of its picks. `x[mask] = number` can do without."""
    x, indices = cast(torch.Tensor, args[0]), leaves(args[1:2])
    masks = [each for each in tensors_in(indices) if each.dtype == torch.bool]
    is_one_mask = len(indices) == len(masks) == 1 and masks[0].shape == x.shape
    if op is operator("index_put_") and is_one_mask and not any(args[3:]) and not cast(torch.Tensor, args[2]).ndim:
        return operator("masked_fill_.Tensor"), (x, masks[0], args[2])
    require(indices and not masks, f"{op} reads a value back")
    return op, args


def step_behind(function: Kernel) -> Kernel:
    """The target of an opaque step's nodes."""
    return cast(Kernel, inspect.unwrap(function))


class _Recorder(DispatchMode):
    def __init__(self, inputs: Sequence[object]) -> None:
        cast(Callable[[], None], super().__init__)()
        self.graph, self.constants = Graph(), dict[Node, torch.Tensor]()
        self._nodes: dict[int, Node] = {}  # by id, for as long as the value lives
        self._watched: list[weakref.ref[object]] = []
        self._last_input: Node | None = None
        for each in inputs:
            self._add_input(each)

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if any(issubclass(each, Wrapper) for each in types):
            return NotImplemented  # it comes back as operators on plain tensors
        require(torch.Tag.nondeterministic_seeded not in op.tags, f"{op} draws random numbers")
        op, args = _without_counts(op, args) if op in _COUNTING else (op, args)
        recorded = self._without_writes(op, args) if schema_of(op).is_mutable else op
        fallbacks = this_thread.fallbacks
        result = self.step(op, args, kwargs or {}, recorded)
        # A replay is one submission, in which the host has no turn.
        require(this_thread.fallbacks == fallbacks, f"{op} runs on the CPU")
        places = {is_ours(each) for each in tensors_in((*args, result)) if each.numel()} if op in _COPIES else ()
        require(len(places) < 2, "it copies to or from the host")
        return result

    def _without_writes(self, op: OpOverload, args: Args) -> OpOverload | None:
        """The plain form of `x /= y` and the like, where nothing else sees x's memory."""
        x, name = cast(torch.Tensor, args[0]), Signature(op).name.replace("_.", ".").removesuffix("_")
        is_known = torch.Tag.pointwise in op.tags or name == "scatter.value"
        if not is_known or not Signature(op).is_in_place or not x.is_contiguous():
            return None
        node = cast(Node, self.node_of(x))
        sources = (node, *node.all_input_nodes[: node.target is getitem], *node.users)
        is_shared = node.op == "placeholder" or any(
            getattr(each.target, "is_view", False) or each.target in RESHAPES for each in sources
        )
        operands = tensors_in(args) if torch.Tag.pointwise in op.tags else []
        has_one_dtype = all(each.dtype == x.dtype and each.is_contiguous() for each in operands)
        return operator(name) if has_one_dtype and not is_shared else None

    def step(self, function: Kernel, args: Args, kwargs: Kwargs, recorded: Kernel | None = None) -> object:
        operands = cast(tuple[tuple[Argument, ...], dict[str, Argument]], map_tree(self.node_of, (args, kwargs)))
        result = function(*args, **kwargs)
        require(all(each is None or torch.is_tensor(each) for each in leaves(result)), f"{function} reads a value back")
        node = self.graph.call_function(recorded or function, *operands)
        if isinstance(result, list | tuple):
            for place, each in enumerate(result):
                self._name(each, self.graph.call_function(getitem, (node, place)))
        elif result is not None:
            self._name(result, node)
        return result

    def node_of(self, value: object) -> object:
        if id(value) not in self._nodes and isinstance(value, torch.Tensor):
            self._add_input(value)
            self.constants[self._nodes[id(value)]] = value
        return self._nodes.get(id(value), value)

    def _add_input(self, value: object) -> None:
        with self.graph.inserting_after(self._last_input) if self._last_input else self.graph.inserting_before():
            self._last_input = self.graph.placeholder(f"input_{len(self._watched)}")
        self._name(value, self._last_input)

    def _name(self, value: object, node: Node) -> None:
        nodes, key = self._nodes, id(value)
        nodes[key] = node
        self._watched.append(weakref.ref(value, lambda _: nodes.pop(key, None)))
        if isinstance(value, torch.Tensor):
            node.meta["val"] = Wrapper.like(value, value.device) if is_ours(value) else value


def _writes(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable


def _fused_between_writes(module: GraphModule, rewrites: Sequence[Rewrite]) -> GraphModule:
    """The rewrites move steps about, and so each run of steps that write no tensor is fused by itself."""
    runs = [list(nodes) for _, nodes in itertools.groupby(list(module.graph.nodes), _writes)]
    whole = module if len(runs) == 1 else split_graph(module, runs)
    for part in list(whole.children()) or [whole]:
        if isinstance(part, GraphModule) and not any(map(_writes, part.graph.nodes)):
            fuse(part, rewrites)
    return whole


def record(
    function: Callable[..., torch.Tensor], *inputs: object, folds: Folds | None = None, rewrites: Sequence[Rewrite] = ()
) -> tuple[torch.Tensor, Callable[..., torch.Tensor]]:
    """`function(*inputs)`, and a quicker function for inputs like these.

    Inputs that are not tensors reach only opaque steps. It raises `UnsupportedError` if no graph could repeat the run.
    Steps on weights alone go to `folds`, which the caller must refresh before each run.
    """
    recorder = _Recorder(inputs)
    try:
        _thread.recorder = recorder
        with recorder:
            result = function(*inputs)
    finally:
        _thread.recorder = None
    recorder.graph.output(cast(Node, recorder.node_of(result)))
    constants = list(recorder.constants.values())
    folded = folds.fold(recorder.graph, recorder.constants) if folds else []
    share_crossings(recorder.graph)  # before any rewrite takes one for a mere cast
    module = _fused_between_writes(GraphModule({}, recorder.graph), rewrites)
    return result, lambda *given: module(*given, *constants, *(each.result for each in folded))
