"""`linear` on cuBLAS, through PyTorch's CUDA graphs: float16 weights, activations and results."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from bench.engines.cuda import choose_gpu, graph_sampler
from bench.engines.peer import Case, copies_for, measure_cases
from bench.jobs import Job, Message, Ready, Setup
from vkgemm._bench.linear import answers, random_activations
from vkgemm._bench.workload import Shape
from vkgemm._weights.samples import random_weights


def linear(job: Job, setup: Setup) -> Iterator[Message]:
    import torch

    version = choose_gpu(setup)
    cases = [case for sweep in job.sweeps for shape in sweep.shapes for case in _prepare(job, setup, shape, sweep.ms)]
    torch.cuda.synchronize()
    yield Ready(version)
    yield from measure_cases(setup, cases)


def _prepare(job: Job, setup: Setup, shape: Shape, ms: tuple[int, ...]) -> list[Case]:
    import torch

    n, k = shape
    host_x, host_weights = random_activations(max(ms), k), np.asarray(random_weights("F16", shape))
    answer_for = answers(host_x, host_weights)
    whole_x = torch.from_numpy(host_x).cuda().half()
    whole_out = torch.empty((max(ms), n), dtype=torch.float16, device="cuda")
    weights = [torch.from_numpy(host_weights).cuda()]
    weights += [weights[0].clone() for _ in range(1, copies_for(setup, host_weights.nbytes))]

    def case(m: int) -> Case:
        x, out = whole_x[:m], whole_out[:m]

        def multiply(copy: int) -> None:
            torch.mm(x, weights[copy].T, out=out)

        sample = graph_sampler(multiply, len(weights))

        def start() -> Callable[[], float]:
            # A graph holds only addresses. This call keeps x and the weights alive, by way of `multiply`.
            multiply(0)
            out.fill_(math.nan)
            return sample

        error = partial(answer_for(m).error, lambda row: out[row].cpu().numpy())
        bytes_moved = 2 * (n * k + m * (n + k))
        return Case(job.row("F16", shape, m), len(weights), 2 * m * n * k, bytes_moved, start, error)

    return [case(m) for m in ms]
