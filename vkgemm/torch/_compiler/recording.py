"""Makes a fused graph from one ordinary run, in a fraction of the time that `torch.compile` takes.

The graph has that run's sizes and Python numbers, and nothing guards them: that is the caller's job.
"""

import functools
import threading
import weakref
from collections.abc import Sequence
from operator import getitem
from typing import Any

import torch
from torch.fx.node import has_side_effect

from vkgemm.torch._compat import DispatchMode, Kernel, Wrapper, leaves, map_tree, operator, schema_of, without_modes
from vkgemm.torch._compiler.fusion import fuse
from vkgemm.torch._compiler.graphs import RESHAPES
from vkgemm.torch._device.tensors import is_ours
from vkgemm.torch._dispatch.signatures import Signature

_thread = threading.local()


def whole_step(function: Kernel) -> Kernel:
    """A recording holds it as one step, which is never dropped. It may write to what is not a tensor."""
    has_side_effect(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not (recorder := getattr(_thread, "recorder", None)):
            return function(*args, **kwargs)
        with without_modes():
            return recorder.step(function, args, kwargs)

    return call


class _Recorder(DispatchMode):  # type: ignore[misc]
    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__()
        self.graph, self.constants = torch.fx.Graph(), list[Any]()
        self.writes_tensors = False
        self._nodes: dict[int, Any] = {}  # by id, for as long as the value lives
        self._watched: list[Any] = []
        self._last_input = None
        for each in inputs:
            self._add_input(each)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(each, Wrapper) for each in types):
            return NotImplemented  # it comes back as operators on plain tensors
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise NotImplementedError(f"{op} draws random numbers")
        recorded = self._without_writes(op, args) if schema_of(op).is_mutable else op
        self.writes_tensors |= not recorded
        return self.step(op, args, kwargs or {}, recorded)

    def _without_writes(self, op: Any, args: Any) -> Any:
        """For `x /= y` and the like, where nothing else sees x's memory."""
        x, name = args[0], Signature(op).name.replace("_.", ".").removesuffix("_")
        if torch.Tag.pointwise not in op.tags or not Signature(op).is_in_place or not x.is_contiguous():
            return None
        node = self.node_of(x)
        sources = (node, *node.all_input_nodes[: node.target is getitem], *node.users)
        is_shared = node.op == "placeholder" or any(
            getattr(each.target, "is_view", False) or each.target in RESHAPES for each in sources
        )
        has_one_dtype = all(each.dtype == x.dtype and each.is_contiguous() for each in args if torch.is_tensor(each))
        return operator(name) if has_one_dtype and not is_shared else None

    def step(self, function: Kernel, args: Any, kwargs: Any, recorded: Any = None) -> Any:
        operands = map_tree(self.node_of, (args, kwargs))
        result = function(*args, **kwargs)
        if any(not (each is None or torch.is_tensor(each)) for each in leaves(result)):
            raise NotImplementedError(f"{function} reads a value back")
        node = self.graph.call_function(recorded or function, *operands)
        if isinstance(result, list | tuple):
            for place, each in enumerate(result):
                self._name(each, self.graph.call_function(getitem, (node, place)))
        elif result is not None:
            self._name(result, node)
        return result

    def node_of(self, value: Any) -> Any:
        if id(value) not in self._nodes and torch.is_tensor(value):
            self.constants.append(value)
            self._add_input(value)
        return self._nodes.get(id(value), value)

    def _add_input(self, value: Any) -> None:
        with self.graph.inserting_after(self._last_input) if self._last_input else self.graph.inserting_before():
            self._last_input = self.graph.placeholder(f"input_{len(self._watched)}")
        self._name(value, self._last_input)

    def _name(self, value: Any, node: Any) -> None:
        nodes, key = self._nodes, id(value)
        nodes[key] = node
        self._watched.append(weakref.ref(value, lambda _: nodes.pop(key, None)))
        if torch.is_tensor(value):
            node.meta["val"] = Wrapper.like(value, value.device) if is_ours(value) else value


def record(function: Kernel, *inputs: Any) -> tuple[Any, Kernel]:
    """`function(*inputs)`, which is one tensor, and a quicker function for inputs like these.

    Inputs that are not tensors reach only whole steps. It raises NotImplementedError if no graph could repeat the run.
    """
    recorder = _Recorder(inputs)
    try:
        _thread.recorder = recorder
        with recorder:
            result = function(*inputs)
    finally:
        _thread.recorder = None
    recorder.graph.output(recorder.node_of(result))
    module, constants = torch.fx.GraphModule({}, recorder.graph), recorder.constants
    if not recorder.writes_tensors:  # the rewrites move steps about
        fuse(module)
    return result, lambda *given: module(*given, *constants)
