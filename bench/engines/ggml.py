"""ggml's Vulkan backend through ctypes: as much of its C interface as timing an operation needs."""

from __future__ import annotations

import ctypes
import os
import sys
import time
from collections.abc import Callable, Iterator
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.engines.peer import Case, measure_cases
from bench.jobs import Job, Message, Ready, Setup
from vkgemm import UnsupportedError
from vkgemm._bench import AUTOMATIC
from vkgemm._core.caps import Caps
from vkgemm._plan.paths import path_rejection
from vkgemm._weights.gguf_types import gguf_types

Handle = int
Operation = Callable[[Handle, int], Handle]  # given a context and a number, makes that node of a graph

_SWITCHES = ("GGML_VK_DISABLE_COOPMAT2", "GGML_VK_DISABLE_COOPMAT")
_SWITCHES_FOR_PATH = {AUTOMATIC: (), "coopmat2": (), "coopmat": _SWITCHES[:1], "plain": _SWITCHES}
_SAMPLE_US = 8000.0  # the host's clock times it, so a graph has to drown its submission and its wait
_MOST_NODES = 1024
_TENSORS_FOR_EACH_NODE = 8
_SPARE_BYTES = 4096  # a buffer's size is rounded for alignment


class _InitParameters(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


# The result's type, then the arguments'.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "version": (c_char_p,),
    "commit": (c_char_p,),
    "init": (c_void_p, _InitParameters),
    "tensor_overhead": (c_size_t,),
    "graph_overhead_custom": (c_size_t, c_size_t, c_bool),
    "new_tensor": (c_void_p, c_void_p, c_int, c_int, ctypes.POINTER(c_int64)),
    "mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "mul_mat_id": (c_void_p, *[c_void_p] * 4),
    "flash_attn_ext": (c_void_p, *[c_void_p] * 5, *[c_float] * 3),
    "conv_2d_direct": (c_void_p, *[c_void_p] * 3, *[c_int] * 6),
    "conv_2d_dw_direct": (c_void_p, *[c_void_p] * 3, *[c_int] * 6),
    "prec_set_acc": (c_bool, c_void_p, c_int),
    "new_graph_custom": (c_void_p, c_void_p, c_size_t, c_bool),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "backend_alloc_buffer": (c_void_p, c_void_p, c_size_t),
    "backend_alloc_ctx_tensors": (c_void_p, c_void_p, c_void_p),
    "backend_buffer_get_base": (c_void_p, c_void_p),
    "backend_tensor_alloc": (c_int, c_void_p, c_void_p, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_supports_op": (c_bool, c_void_p, c_void_p),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
    "backend_vk_init": (c_void_p, c_size_t),
    "backend_vk_get_device_count": (c_int,),
    "backend_vk_get_device_description": (None, c_int, c_char_p, c_size_t),
}


class Ggml:
    """One for each process, which frees everything when it ends."""

    def __init__(self, caps: Caps, folder: str | Path | None, path: str) -> None:
        if path != AUTOMATIC and (reason := path_rejection(path, caps)):
            raise UnsupportedError(reason)
        for name in _SWITCHES:
            os.environ.pop(name, None)
        os.environ.update(dict.fromkeys(_SWITCHES_FOR_PATH[path], "1"))
        if caps.kind == "cpu":
            os.environ.setdefault("GGML_VK_VISIBLE_DEVICES", "0")  # it passes over CPU devices unless told
        assert folder
        pattern = {"win32": "ggml-{}.dll", "darwin": "libggml-{}.dylib"}.get(sys.platform, "libggml-{}.so")
        base, vulkan = (ctypes.CDLL(str(Path(folder, pattern.format(part)))) for part in ("base", "vulkan"))
        self._functions = {}
        for name, (result, *arguments) in _SIGNATURES.items():
            function = self._functions[name] = getattr(vulkan if "_vk_" in name else base, f"ggml_{name}")
            function.restype, function.argtypes = result, arguments
        self.version = f"{self.call('version').decode()} ({self.call('commit').decode()})"
        self._backend = self.make("backend_vk_init", self._find_device(caps.name))

    def call(self, name: str, *arguments: object) -> Any:
        return self._functions[name](*arguments)

    def make(self, name: str, *arguments: object) -> Handle:
        handle: Handle | None = self.call(name, *arguments)
        if not handle:
            raise RuntimeError(f"ggml_{name} failed")
        return handle

    def tensor(self, context: Handle, format: str, shape: tuple[int, ...]) -> Handle:
        """`shape` is in NumPy's order."""
        sizes = (c_int64 * len(shape))(*reversed(shape))
        return self.make("new_tensor", context, gguf_types()[format].id, len(shape), sizes)

    def multiplies(self, format: str, shape: tuple[int, ...]) -> bool:
        """Whether the backend has `mul_mat` for such weights."""
        context = self._context(3)
        weights, x = self.tensor(context, format, shape), self.tensor(context, "F32", (1, shape[-1]))
        return bool(self.call("backend_supports_op", self._backend, self.make("mul_mat", context, weights, x)))

    def copies(self, format: str, shape: tuple[int, ...], data: NDArray[Any], count: int) -> list[Handle]:
        context = self._context(count)
        tensors = [self.tensor(context, format, shape) for _ in range(count)]
        self.make("backend_alloc_ctx_tensors", context, self._backend)
        for tensor in tensors:
            self.write(tensor, data)
        return tensors

    def floats(self, shape: tuple[int, int]) -> tuple[Handle, Handle]:
        """A buffer, and a float32 tensor that fills it."""
        buffer = self.make("backend_alloc_buffer", self._backend, 4 * shape[0] * shape[1] + _SPARE_BYTES)
        return buffer, self.place(self.tensor(self._context(1), "F32", shape), buffer)

    def place(self, tensor: Handle, buffer: Handle) -> Handle:
        """Put the tensor at the start of the buffer, over any others there."""
        if self.call("backend_tensor_alloc", buffer, tensor, self.call("backend_buffer_get_base", buffer)):
            raise RuntimeError("ggml_backend_tensor_alloc failed")
        return tensor

    def write(self, tensor: Handle, data: NDArray[Any], offset: int = 0) -> None:
        data = np.ascontiguousarray(data)
        self.call("backend_tensor_set", tensor, data.ctypes.data, offset, data.nbytes)

    def read_row(self, tensor: Handle, length: int, row: int) -> NDArray[np.float32]:
        data = np.empty(length, np.float32)
        self.call("backend_tensor_get", tensor, data.ctypes.data, row * data.nbytes, data.nbytes)
        return data

    def graph(self, operation: Operation, nodes: int) -> Callable[[], float]:
        """What runs a graph of so many nodes, and gives the microseconds for each."""
        size = _TENSORS_FOR_EACH_NODE * nodes
        context = self._context(size, self.call("graph_overhead_custom", size, False))
        graph = self.make("new_graph_custom", context, size, False)
        for index in range(nodes):
            node = operation(context, index)
            if index == 0 and not self.call("backend_supports_op", self._backend, node):
                raise UnsupportedError("ggml's Vulkan backend does not support this case")
            self.call("build_forward_expand", graph, node)

        def run() -> float:
            start = time.perf_counter()
            if status := self.call("backend_graph_compute", self._backend, graph):
                raise RuntimeError(f"ggml_backend_graph_compute gave status {status}")
            return (time.perf_counter() - start) / nodes * 1e6

        return run

    def long_graph(self, operation: Operation, copies: int) -> Callable[[], float]:
        """A graph that is long enough to time, and uses each copy of the weights equally often."""
        run = self.graph(operation, copies)
        nodes = copies
        # A short graph's time is mostly its submission, so the first estimate of the length falls short.
        for _ in range(2):
            rounds = min(round(_SAMPLE_US / (min(run(), run()) * copies)), _MOST_NODES // copies)
            if rounds * copies <= nodes:
                break
            nodes = rounds * copies
            run = self.graph(operation, nodes)
        return run

    def _context(self, tensors: int, more_bytes: int = 0) -> Handle:
        size = (tensors + 1) * self.call("tensor_overhead") + more_bytes
        return self.make("init", _InitParameters(size, None, True))

    def _find_device(self, name: str) -> int:
        names = []
        for index in range(self.call("backend_vk_get_device_count")):
            text = ctypes.create_string_buffer(256)
            self.call("backend_vk_get_device_description", index, text, len(text))
            names.append(text.value.decode(errors="replace"))
        if name not in names:
            raise RuntimeError(f"ggml sees {names}, and not {name!r}; set GGML_VK_VISIBLE_DEVICES")
        return names.index(name)


def measure_sweeps(job: Job, setup: Setup, prepare: Callable[..., list[Case]]) -> Iterator[Message]:
    """`prepare` gives the cases of one format and shape."""
    ggml = Ggml(setup.caps, setup.ggml_folder, job.paths[0])
    cases = [
        case
        for sweep in job.sweeps
        for shape in sweep.shapes
        for format in sweep.formats
        for case in prepare(ggml, job, setup, format, shape, sweep.ms)
    ]
    yield Ready(ggml.version)
    yield from measure_cases(setup, cases)
