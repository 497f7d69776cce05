"""`linear`, `embedding` and `moe_linear` on weights that lie in several buffers: one ordinary call for each part."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from vkgemm._core.dtypes import ELEMENT_TYPES
from vkgemm._engine.array import Array, empty, upload
from vkgemm._engine.host import HostData
from vkgemm._engine.launch import prepare
from vkgemm._engine.services import require_no_capture
from vkgemm._ops.call import Call, Immediate
from vkgemm._plan.layout import Layout
from vkgemm._plan.rowwise.elementwise import plan_add

WEIGHTS_SLOT = 1


class _ByParts(Call, ABC):
    """It is checked, and explained, as if the weights were whole."""

    __slots__ = ()
    split_slot = WEIGHTS_SLOT

    def run(self) -> Any:
        (layout,) = prepare(self.device, self.request).outputs
        to_host = type(self.out) is not Array and (self.out is not None or type(self.inputs[0]) is not Array)
        if to_host or self.on_host:
            require_no_capture(self.device, "a call with host arrays")
        inputs = [upload(self.device, value) if type(value) is HostData else value for value in self.inputs]
        result = self._result(layout, *inputs)
        if self.out is None:
            return result.numpy() if to_host else result
        self.out[...] = result
        return self.out

    @abstractmethod
    def _result(self, layout: Layout, *inputs: Any) -> Array: ...

    def _on_part(self, inputs: tuple[Any, ...], options: Any, out: Array | None = None) -> Any:
        return Call("a part of split weights", self.request.planner, inputs, out, options).run()

    @property
    def _options(self) -> Any:
        return self.request.arguments[-1]


class LinearByParts(_ByParts):
    """Each part gives some columns of the result."""

    __slots__ = ()

    def _result(self, layout: Layout, *inputs: Any) -> Array:
        x, w, bias, residual, *prologue = inputs
        result = empty(layout.shape, ELEMENT_TYPES[layout.type], device=self.device)
        for first, part in w.parts.items():
            own = (..., slice(first, first + len(part)))
            sliced = (
                each[own] if each is not None and each.shape[-1:] == (len(w),) else each for each in (bias, residual)
            )
            self._on_part((x, part, *sliced, *prologue), self._options, result[own])
        return result


class EmbeddingByParts(_ByParts):
    """Each part gives zeros for the ids that are not its own, so the results add up."""

    __slots__ = ()

    def _result(self, layout: Layout, *inputs: Any) -> Array:
        ids, w = inputs
        dtype = ELEMENT_TYPES[layout.type]
        return _total(self._on_part((_counted_from(first, ids), part), dtype) for first, part in w.parts.items())


class ExpertsByParts(_ByParts):
    """Likewise, in float32 so that the result is rounded once."""

    __slots__ = ()

    def _result(self, layout: Layout, *inputs: Any) -> Array:
        x, w, ids, weights, bias, residual, *prologue = inputs
        options = self._options._replace(out_dtype=np.float32)
        parts = (
            self._on_part(
                (
                    *(x, part, _counted_from(first, ids), weights),
                    None if bias is None else bias[first : first + len(part)],
                    None if first else residual,
                    *prologue,
                ),
                options,
            )
            for first, part in w.parts.items()
        )
        return _total(parts).astype(ELEMENT_TYPES[layout.type])


def _counted_from(first: int, ids: Array) -> Any:
    return Call(
        "add", plan_add, (ids.astype(np.int32), Immediate("add", "fi", -first, -first)), None, (None, True)
    ).run()


def _total(parts: Any) -> Array:
    total: Array = next(parts)
    for part in parts:
        Call("add", plan_add, (total, part), total, (None, False), in_place=(0, 1)).run()
    return total
