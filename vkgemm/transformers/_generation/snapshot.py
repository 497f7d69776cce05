"""All that a model's `forward` may depend on, so that a change such as a new adapter is noticed at the next step.

That can be known only for a library's code, which reads nothing but its layers' attributes and tensors. The check is
mostly one comparison of many dicts with their copies, which Python makes with no call for each entry.
"""

import math
from collections.abc import Mapping
from operator import attrgetter, methodcaller
from types import MethodType

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module, Parameter
from transformers import PreTrainedConfig

from vkgemm.torch._compat import GLOBAL_FORWARD_HOOKS, call_override, forward_hooks_of, tables_of
from vkgemm.torch._device.tensors import is_ours
from vkgemm.torch._eager.library_code import CodeSnapshot, is_library_code
from vkgemm.torch._eager.modules import FusedCall
from vkgemm.torch._quantization.tensor import QuantizedTensor
from vkgemm.transformers._compat.layers import registered_functions
from vkgemm.transformers._compat.models import POSITION_SHIFT, implementations_of, is_output_hook
from vkgemm.transformers._generation.parts import modules_for_text

MOST_HOST_ELEMENTS = 1024  # of an array on the host, whose values are compared at each step
_EVERY_MODULES = set(vars(Module()))
_UNREAD = dict.fromkeys(("forward", POSITION_SHIFT))  # the root's attributes that no recording depends on
_LAYOUT = attrgetter("shape", "dtype"), methodcaller("stride"), methodcaller("data_ptr")


class Snapshot:
    """`is_called` says that the root is called as a module, so that its hooks and its `forward` count too."""

    def __init__(self, root: Module, is_called: bool) -> None:
        self._is_called, self._code = is_called, CodeSnapshot()
        self._containers: dict[int, object] = {}  # dicts, lists and sets, by identity
        self._dense: list[Tensor] = []
        self._quantized: list[QuantizedTensor] = []
        self._on_host: list[Tensor | NDArray[np.generic]] = []  # a recording holds these as numbers
        self._obstacles: list[str] = []
        self._watch_hooks(*GLOBAL_FORWARD_HOOKS)
        self._watch_implementations(vars(root).get("config"))
        for module in modules_for_text(root):
            self._watch_module(module, is_called or module is not root)
        self._empty = [each for each in self._containers.values() if not each]  # most are, and this check is quicker
        self._live = [each for each in self._containers.values() if each]
        self._saved = [each.copy() for each in self._live if isinstance(each, dict | list | set)]
        self._facts = self._facts_of(root)
        # Why no recording could stand for the model.
        self.obstacle = self._obstacles[0] if self._obstacles else self._code.obstacle

    def is_current(self, root: Module) -> bool:
        if any(self._empty) or not self._code.is_current():
            return False  # first, since that tells tensors apart by identity, where `==` would compute
        try:
            return self._live == self._saved and self._facts_of(root) == self._facts
        except (RuntimeError, ValueError):  # an array has taken a number's place, so their `==` has no one answer
            return False

    def _facts_of(self, root: Module) -> list[object]:
        # The root's attributes are copied each time, since its `forward` leads back to whoever holds this snapshot.
        facts: list[object] = [{**vars(root), **_UNREAD}, *(each.tolist() for each in self._on_host)]
        facts += [list(map(read, self._dense)) for read in _LAYOUT]
        return [*facts, [(id(each.handle), each.dtype, each.is_transposed) for each in self._quantized]]

    def _watch_module(self, module: Module, is_called: bool) -> None:
        state, kind = vars(module), type(module).__name__
        if module.training:
            self._obstacles.append(f"its {kind} is in training mode")
        if is_called:
            self._containers[id(state)] = state
            self._watch_hooks(*forward_hooks_of(module))
            forward = state.get("forward")
            if not is_library_code(forward) or (isinstance(forward, MethodType) and forward.__self__ is not module):
                self._obstacles.append(f"the forward of its {kind} has been replaced")
            if not isinstance(call_override(module), FusedCall | None):
                self._obstacles.append(f"its {kind} has been compiled")
        for table in tables_of(module):
            self._watch(table)
        for name in state.keys() - _EVERY_MODULES - ({"forward"} if is_called else _UNREAD.keys()):
            if not is_library_code(state[name]):
                self._obstacles.append(f"the {name} of its {kind} is code from outside its library")
            if is_called and isinstance(state[name], Tensor):
                self._code.watch_entry(state, name)
            self._watch(state[name])
        for name in ("__call__", "forward"):
            self._code.watch_method(type(module), name)

    def _watch_hooks(self, *tables: Mapping[int, object]) -> None:
        for table in tables:
            self._containers[id(table)] = table
            if not all(map(is_output_hook, table.values())):
                self._obstacles.append("it has hooks")

    def _watch_implementations(self, config: object) -> None:
        for name in filter(None, implementations_of(config) if isinstance(config, PreTrainedConfig) else ()):
            for table in registered_functions():
                self._code.watch_entry(table, name)
                if not is_library_code(table.get(name)):
                    self._obstacles.append(f"its implementation {name!r} has been replaced")

    def _watch(self, value: object) -> None:
        value = vars(value) if isinstance(value, PreTrainedConfig) else value
        if type(value) is QuantizedTensor:
            self._quantized.append(value)
        elif isinstance(value, Tensor) and type(value) not in (Tensor, Parameter):
            self._obstacles.append(f"it has a tensor of the class {type(value).__name__}")
        elif is_ours(value):
            self._dense.append(value)
        elif isinstance(value, Tensor | np.ndarray):
            if getattr(value, "is_meta", False) or math.prod(value.shape) > MOST_HOST_ELEMENTS:
                self._obstacles.append("it has tensors that are not on vk")
            else:
                self._on_host.append(value)
        elif isinstance(value, dict | list | set | tuple) and id(value) not in self._containers:
            self._containers |= {} if isinstance(value, tuple) else {id(value): value}
            for key, each in value.items() if isinstance(value, dict) else enumerate(value):
                if isinstance(value, dict) and isinstance(key, str) and isinstance(each, Tensor):
                    self._code.watch_entry(value, key)
                self._watch(each)
