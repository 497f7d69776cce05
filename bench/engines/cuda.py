"""What the engines on PyTorch share: choosing the GPU, and timing a CUDA graph."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from bench.jobs import Setup

_FEWEST_CALLS = 16  # in one graph


def has_cuda(setup: Setup) -> bool:
    import torch

    return setup.caps.vendor == "NVIDIA" and bool(torch.cuda.is_available())


def choose_gpu(setup: Setup) -> str:
    """Make the run's device PyTorch's own, and describe the two."""
    import torch

    if not has_cuda(setup):
        raise RuntimeError(f"PyTorch has no CUDA on {setup.caps.name}")
    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    if len(names) > 1:
        torch.cuda.set_device(names.index(setup.caps.name))
    return f"PyTorch {torch.__version__} on {torch.cuda.get_device_name()}"


def graph_sampler(call: Callable[[int], None], copies: int) -> Callable[[], float]:
    """What gives the microseconds of `call(copy)`, from a graph that uses each copy equally often.

    A graph holds only addresses, so the caller must keep the tensors alive.
    """
    import torch

    for index in range(3):  # cuBLAS and cuDNN cannot start up during a capture
        call(index % copies)
    calls = math.ceil(_FEWEST_CALLS / copies) * copies
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for index in range(calls):
            call(index % copies)

    def sample() -> float:
        before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # the timed replay is launched while this one runs
        before.record()
        graph.replay()
        after.record()
        after.synchronize()
        return float(before.elapsed_time(after)) * 1e3 / calls

    return sample


def capture_result(call: Callable[[int], Any], copies: int) -> tuple[Callable[[], Callable[[], float]], Any]:
    """For a call with no `out=`: a `Case`'s `start`, and the tensor that each replay's last call writes."""
    kept: dict[str, Any] = {"call": call}  # it holds the inputs, which must live as long as `start`

    def keep_result(copy: int) -> None:
        kept["out"] = call(copy)

    sample = graph_sampler(keep_result, copies)

    def start() -> Callable[[], float]:
        kept["out"].fill_(math.nan)
        return sample

    return start, kept["out"]
