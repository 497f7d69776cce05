"""What vkgemm costs the host: an eager call, an upload, and the wait for a first result."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import vkgemm as vg
from bench.engines.ours import open_device
from bench.jobs import Job, Message, Ready, Setup
from vkgemm._bench.linear import answers, random_activations
from vkgemm._engine.program import HOST_US
from vkgemm._oracle import tolerances
from vkgemm._runtime.stream import BATCH_US, MOST_IN_FLIGHT
from vkgemm._weights.samples import random_weights

_BURSTS = 15
_LONGEST_BURST = 200
_UPLOADS = 5
_NO_DRIVER_CACHES = {"__GL_SHADER_DISK_CACHE": "0", "MESA_SHADER_CACHE_DISABLE": "true"}
_FIRST_RESULT = """
import sys
import numpy as np
import vkgemm as vg

x, blocks = np.load("x.npy"), np.load("blocks.npy", mmap_mode="r")
y = vg.linear(x, vg.from_blocks(blocks, sys.argv[1], (len(blocks), x.shape[1])))
print("done", flush=True)
np.save("y.npy", y)
"""


def figures(job: Job, setup: Setup) -> Iterator[Message]:
    """Every format is uploaded. The calls use the first."""
    (sweep,) = job.sweeps
    (shape,) = sweep.shapes
    device = open_device(setup.selector)
    host_weights = {format: random_weights(format, shape) for format in sweep.formats}
    weights, *_ = [vg.asarray(array, device=device) for array in host_weights.values()]
    xs = {m: vg.asarray(random_activations(m, shape[1]), device=device) for m in sweep.ms}
    outs = {m: vg.linear(x, weights) for m, x in xs.items()}
    device.synchronize()
    yield Ready()
    for m, x in xs.items():
        yield {f"call_us m={m}": _call_us(x, weights, None), f"call_us m={m} out": _call_us(x, weights, outs[m])}
    for format, array in host_weights.items():
        yield {f"upload_gb_per_s {format}": _upload_gb_per_s(device, array)}
    for m in sweep.ms:
        yield {f"first_result_s m={m}": _first_result_s(setup, host_weights[sweep.formats[0]], m)}


def _call_us(x: vg.Array, weights: vg.Array, out: vg.Array | None) -> float:
    """In bursts that are too short to fill the queue, so that no call waits for the GPU. Submissions count."""
    estimate_us = sum(dispatch.estimate_us + HOST_US for dispatch in vg.explain(vg.linear, x, weights)._dispatches)
    calls = min(_LONGEST_BURST, int(MOST_IN_FLIGHT / 2 * max(BATCH_US / estimate_us, 1)))
    times = []
    for _ in range(_BURSTS):
        start = time.perf_counter()
        for _ in range(calls):
            vg.linear(x, weights, out=out)
        times.append((time.perf_counter() - start) / calls)
        x.device.synchronize()
    return round(statistics.median(times) * 1e6, 2)


def _upload_gb_per_s(device: vg.Device, weights: Any) -> float:
    """Each upload is kept, so each needs new device memory, as in loading a model."""
    kept, times = [], []
    for _ in range(_UPLOADS):
        start = time.perf_counter()
        kept.append(vg.asarray(weights, device=device))
        device.synchronize()
        times.append(time.perf_counter() - start)
    return float(f"{weights.nbytes / statistics.median(times) / 1e9:.4g}")


def _first_result_s(setup: Setup, weights: Any, m: int) -> float:
    """From starting Python until it has a result on the host, which is then checked."""
    x = random_activations(m, weights.shape[1])
    # The child starts in another folder, and must find this very package.
    search_path = os.pathsep.join([str(Path(vg.__file__).parent.parent), *map(os.path.abspath, sys.path)])
    environment = {**os.environ, **_NO_DRIVER_CACHES, "PYTHONPATH": search_path}
    if setup.selector is not None:
        environment["VKGEMM_DEVICE"] = setup.selector
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "x.npy"), x)
        np.save(Path(folder, "blocks.npy"), weights.blocks)
        command = [sys.executable, "-c", _FIRST_RESULT, weights.format]
        start = time.perf_counter()
        with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True) as child:
            assert child.stdout
            for line in child.stdout:
                if line.strip() == "done":
                    break
            seconds = time.perf_counter() - start
        if child.returncode:
            raise RuntimeError(f"the cold start ended with status {child.returncode}")
        error = answers(x, weights)(m).error(np.load(Path(folder, "y.npy")).__getitem__)
    if not error <= tolerances.PRODUCT:
        raise RuntimeError(f"the cold start's result has an error of {error:.1e}")
    return round(seconds, 3)
