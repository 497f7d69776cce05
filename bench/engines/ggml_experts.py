"""`moe_linear` on ggml's `mul_mat_id`, with its default precision: float32 in and out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from bench.engines.ggml import Ggml, Handle, measure_sweeps
from bench.engines.peer import Case, copies_for
from bench.jobs import Job, Message, Setup
from vkgemm import Quantized
from vkgemm._bench.experts import Answer, Sizes, random_routings
from vkgemm._bench.linear import random_activations
from vkgemm._bench.workload import Shape, rotation
from vkgemm._weights.samples import random_weights


def moe_linear(job: Job, setup: Setup) -> Iterator[Message]:
    return measure_sweeps(job, setup, _prepare)


def _prepare(ggml: Ggml, job: Job, setup: Setup, format: str, shape: Shape, ms: tuple[int, ...]) -> list[Case]:
    sizes = Sizes(*shape)
    host_x, host_weights = random_activations(max(ms), sizes.k), random_weights(format, sizes.w_shape)
    data = host_weights.blocks if isinstance(host_weights, Quantized) else host_weights
    weights = ggml.copies(format, sizes.w_shape, data, copies_for(setup, data.nbytes))
    token_length = sizes.top * sizes.n
    (x_buffer, whole_x), (out_buffer, whole_out) = ggml.floats((max(ms), sizes.k)), ggml.floats((max(ms), token_length))
    ggml.write(whole_x, host_x)

    def case(m: int) -> Case:
        routings = random_routings(sizes, m)
        answer = Answer(host_x, host_weights, routings[0])
        ids = ggml.copies("I32", (m, sizes.top), routings[0], len(routings))
        for tensor, routing in zip(ids, routings, strict=True):
            ggml.write(tensor, routing)
        turns = rotation(weights, ids)

        def node(context: Handle, index: int) -> Handle:
            # With one x for all nodes, ggml would convert it only once. One output makes each wait for the last.
            x = ggml.place(ggml.tensor(context, "F32", (m, 1, sizes.k)), x_buffer)
            its_weights, its_ids = turns[index % len(turns)]
            return ggml.place(ggml.make("mul_mat_id", context, its_weights, x, its_ids), out_buffer)

        def start() -> Callable[[], float]:
            run = ggml.long_graph(node, len(turns))
            for token in answer.tokens:
                ggml.write(whole_out, np.full(token_length, np.nan, np.float32), 4 * token_length * token)
            return run

        ggml.graph(node, 2)()  # compiles its pipelines
        error = partial(answer.error, lambda token: ggml.read_row(whole_out, token_length, token).reshape(-1, sizes.n))
        bytes_moved = sizes.read_weight_bytes(format, m) + sizes.x_and_out_bytes(m)
        return Case(job.row(format, sizes, m, job.paths[0]), len(weights), sizes.flops(m), bytes_moved, start, error)

    return [case(m) for m in ms]
