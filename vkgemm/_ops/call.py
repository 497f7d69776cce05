"""The way from a public function to the device: gather the operands, and launch the plan."""

import functools
import inspect
import struct
from collections.abc import Callable
from itertools import zip_longest
from typing import Any, ParamSpec

import numpy as np

from vkgemm._core.dtypes import element_type, named_type
from vkgemm._engine.array import Array, check_same_device, upload
from vkgemm._engine.device import Device, default_device
from vkgemm._engine.host import HostData, as_ndarray
from vkgemm._engine.launch import Request, add_key, launch, launch_by_key, plan_of, prepare
from vkgemm._engine.operators import FUNCTIONS
from vkgemm._engine.services import require_no_capture
from vkgemm._engine.split_array import SplitArray
from vkgemm._plan.layout import IMMEDIATE, Layout, Shape, contiguous
from vkgemm._plan.plan import Plan
from vkgemm._plan.selection import restriction

Arguments = ParamSpec("Arguments")


class Immediate:
    """An input of 64 bits, which takes the place of an array's address."""

    __slots__ = ("_layout", "_offset")
    _buffer = None

    def __init__(self, op: str, code: str, *values: Any, layout: Layout = IMMEDIATE) -> None:
        """`code` is `struct`'s."""
        self._layout = layout
        try:
            self._offset = int.from_bytes(struct.pack(f"<{code}", *values), "little")
        except (OverflowError, struct.error):
            raise ValueError(f"{op}: the number {values[0]} is too large for float32") from None


class Call:
    """One call of an operation, before any work on the device.

    The planner takes the capabilities, each input's layout, `out`'s layout, whether `out` overlaps an input, and the
    options.
    """

    __slots__ = ("device", "inputs", "on_host", "out", "request")
    split_slot: int | None = None  # the input that may be a `SplitArray`
    takes_int64 = False  # if not, its kernels get int32 copies

    def __init__(
        self,
        name: str,
        planner: Callable[..., Plan],
        inputs: tuple[Any, ...],
        out: Any,
        options: Any,
        in_place: tuple[int, ...] = (),
        device: Device | None = None,
    ) -> None:
        """`in_place` lists the inputs that may be `out` itself, element for element."""
        layouts: list[Layout | None] = []
        overlapping = False
        self.inputs, self.out, self.on_host = list(inputs), out, False
        for slot, value in enumerate((*inputs, out)):
            if type(value) is Array:
                if device is not value._device:
                    device = device or value._device
                    check_same_device(name, device, value._device)
                layout = value._layout
                layouts.append(layout if layout.type != "I64" or self.takes_int64 else self._narrow(slot, value))
            elif value is None:
                layouts.append(None)
            elif type(value) is Immediate:
                layouts.append(value._layout)
            elif type(value) is SplitArray:
                if slot != self.split_slot:
                    value.refuse(f"this operand of {name}")
                device = device or value._device
                check_same_device(name, device, value._device)
                layouts.append(value._layout)
            elif slot < len(inputs):
                self.inputs[slot] = value if type(value) is HostData else HostData(name, value)
                layouts.append(self.inputs[slot].layout)
                self.on_host = True
            elif isinstance(value, np.ndarray) and value.flags.writeable:
                type_of = named_type if self.takes_int64 else element_type
                layouts.append(contiguous(type_of(name, value.dtype), value.shape))
            elif isinstance(value, np.ndarray):
                raise TypeError(f"{name}: out is a read-only ndarray; pass a writable one, such as its copy()")
            else:
                raise TypeError(f"{name}: out must be an Array or a writable ndarray, not {type(value).__name__}")
        if type(out) is Array:
            for slot, value in enumerate(inputs):
                if type(value) is Array and value._buffer is out._buffer and not out._layout.quantized:
                    is_out = slot in in_place and (value._offset, value._layout) == (out._offset, out._layout)
                    overlapping |= not is_out and out._overlaps(value)
        self.device = device or default_device()
        # `Request(...)` itself would be one more call of a Python function.
        self.request = tuple.__new__(Request, (planner, (*layouts, overlapping, options), restriction.get(), False))

    def plan(self) -> Plan:
        return plan_of(self.device, self.request)

    def run(self) -> Any:
        device, arrays, out = self.device, self.inputs, self.out
        if out is None and not self.on_host:
            new = launch(device, self.request, arrays)
            return Array(device, *new[0]) if len(new) == 1 else tuple(Array(device, *each) for each in new)
        to_host = type(out) is not Array and (out is not None or not self._gives_an_array())
        if to_host or self.on_host:
            prepare(device, self.request)  # refuses bad input before any upload
            require_no_capture(device, "a call with host arrays" if to_host else "uploading a host array")
            arrays = [upload(device, value) if type(value) is HostData else value for value in arrays]
        is_written = type(out) is Array and (out._layout.type != "I64" or self.takes_int64)
        results: list[Any] = [out] if is_written else []
        for result in launch(device, self.request, arrays + results):
            results.append(Array(device, *result))
        if to_host:
            results = [result.numpy() for result in results]
        if out is not None and not is_written:
            out[...], results[0] = results[0], out
        return results[0] if len(results) == 1 else tuple(results)

    def _gives_an_array(self) -> bool:
        return type(self.inputs[0]) is Array

    def _narrow(self, slot: int, wide: Array) -> Layout:
        """A number past int32 becomes its nearest, so that an id out of range stays out of range."""
        if slot < len(self.inputs):
            self.inputs[slot] = FUNCTIONS["clip"](wide, -(2**31), 2**31 - 1).astype(np.int32)
        return contiguous("I32", wide.shape)


class GeneralCall(Call):
    """A call of the general kernels. Its result is on the device if any operand is."""

    __slots__ = ()
    takes_int64 = True

    def _gives_an_array(self) -> bool:
        return Array in map(type, self.inputs)


_describers: dict[object, Callable[..., Call]] = {}


def _key_of(describe: object, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A second name for the program of a call with nothing but Arrays, which is found without describing the call."""
    key = [describe]
    for value in args:
        if type(value) is not Array or value._device is not args[0]._device:
            return None
        key.append(value._layout)
    return tuple(key) if args and not restriction.get() else None


def _is_settled_by_layouts(call: Call, args: tuple[Any, ...]) -> bool:
    """Whether it takes these very arrays, and nothing else."""
    return (
        type(call) in (Call, GeneralCall)
        and call.out is None
        and all(given is taken for given, taken in zip_longest(args, call.inputs))
    )


def operation(describe: Callable[Arguments, Call]) -> Callable[Arguments, Any]:
    """Make a public operation from a function that describes its call."""

    @functools.wraps(describe)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
        key = None if kwargs else _key_of(describe, args)
        if key is None:
            return describe(*args, **kwargs).run()
        arrays: tuple[Any, ...] = args
        device = arrays[0]._device
        if new := launch_by_key(device, key, arrays):
            return Array(device, *new[0])
        call = describe(*args, **kwargs)
        result = call.run()
        if _is_settled_by_layouts(call, args) and type(result) is Array:
            add_key(device, key, call.request)
        return result

    # `help()` should show what users get, which is not a `Call`.
    vars(run)["__signature__"] = inspect.signature(describe).replace(return_annotation=Any)
    _describers[run] = describe
    return run


def describe(caller: str, op: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    if not callable(op) or op not in _describers:
        raise TypeError(f"{caller}: the first argument must be an operation such as vkgemm.linear, not {op!r}")
    return _describers[op](*args, **kwargs)


def require(op: str, **operands: object) -> None:
    for name, value in operands.items():
        if value is None:
            raise TypeError(f"{op}: {name} must be an array, not None")


def is_number(value: object) -> bool:
    return isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)


def as_indices(op: str, value: Any) -> Any:
    """NumPy makes floats of a list with nothing in it."""
    if not isinstance(value, list | tuple | range):
        return value
    array = as_ndarray(op, value)
    return array if array.size else array.astype(np.int32)


def is_writable(value: object) -> bool:
    return isinstance(value, Array) or (isinstance(value, np.ndarray) and value.flags.writeable)


def shape_of(operand: Array | HostData) -> Shape:
    """Of an input of a `Call`."""
    return operand.layout.shape if isinstance(operand, HostData) else operand.shape


def check_host_ids(op: str, name: str, ids: Any, w: Any, rank: int) -> None:
    """Both are inputs of a `Call`. What has the wrong type or rank is left to the planner."""
    shape = shape_of(w)
    is_on_host = isinstance(ids, HostData) and ids.layout.type == "I32"
    if is_on_host and len(shape) == rank and ((ids.data < 0) | (ids.data >= shape[0])).any():
        found = f"{ids.data.min()}..{ids.data.max()}"
        raise ValueError(f"{op}: {name} must lie in 0..{shape[0] - 1} for w {shape}, not {found}")


def explain(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Plan:
    """How `op(*args, **kwargs)` would run, without running it."""
    return describe("explain", op, args, kwargs).plan()
