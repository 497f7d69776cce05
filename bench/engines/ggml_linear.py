"""`linear` on ggml, with its default precision: float32 in and out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from bench.engines.ggml import Ggml, Handle
from bench.engines.peer import Case, copies_for, measure_cases
from bench.jobs import Job, Message, Ready, Setup
from bench.suites import GGML_LACKS
from vkgemm import Quantized
from vkgemm._bench import Row
from vkgemm._bench.linear import answers, random_activations
from vkgemm._bench.workload import Shape
from vkgemm._weights.samples import random_weights


def linear(job: Job, setup: Setup) -> Iterator[Message]:
    ggml = Ggml(setup.caps, setup.ggml_folder, job.paths[0])
    cases: list[Case] = []
    lacking: list[Row] = []
    for sweep in job.sweeps:
        for shape, format in product(sweep.shapes, sweep.formats):
            if ggml.multiplies(format, shape):
                cases += _prepare(ggml, job, setup, format, shape, sweep.ms)
            else:
                lacking += [replace(job.row(format, shape, m, job.paths[0]), reason=GGML_LACKS) for m in sweep.ms]
    yield Ready(ggml.version)
    yield from lacking
    yield from measure_cases(setup, cases)


def _prepare(ggml: Ggml, job: Job, setup: Setup, format: str, shape: Shape, ms: tuple[int, ...]) -> list[Case]:
    n, k = shape
    host_x, host_weights = random_activations(max(ms), k), random_weights(format, shape)
    answer_for = answers(host_x, host_weights)
    data = host_weights.blocks if isinstance(host_weights, Quantized) else host_weights
    weights = ggml.copies(format, shape, data, copies_for(setup, data.nbytes))
    (x_buffer, whole_x), (out_buffer, whole_out) = ggml.floats((max(ms), k)), ggml.floats((max(ms), n))
    ggml.write(whole_x, host_x)

    def case(m: int) -> Case:
        answer = answer_for(m)

        def node(context: Handle, index: int) -> Handle:
            # With one x for all nodes, ggml would convert it only once. One output makes each wait for the last.
            x = ggml.place(ggml.tensor(context, "F32", (m, k)), x_buffer)
            return ggml.place(ggml.make("mul_mat", context, weights[index % len(weights)], x), out_buffer)

        def start() -> Callable[[], float]:
            run = ggml.long_graph(node, len(weights))
            for row in answer.rows:
                ggml.write(whole_out, np.full(n, np.nan, np.float32), 4 * n * row)
            return run

        ggml.graph(node, 2)()  # compiles its pipelines
        error = partial(answer.error, partial(ggml.read_row, whole_out, n))
        row = job.row(format, shape, m, job.paths[0])
        return Case(row, len(weights), 2 * m * n * k, data.nbytes + 4 * m * (n + k), start, error)

    return [case(m) for m in ms]
