"""`attention` on ggml's `flash_attn_ext`, with float32 queries, sums and results, as llama.cpp calls it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from bench.engines.ggml import Ggml, Handle, measure_sweeps
from bench.engines.peer import Case, attention_copies
from bench.jobs import Job, Message, Setup
from vkgemm import Quantized
from vkgemm._bench.attention import CAUSAL_ATTENTION, Answer, Sizes, random_keys_and_values, random_queries
from vkgemm._bench.workload import Shape

_GGML_PREC_F32 = 10


def attention(job: Job, setup: Setup) -> Iterator[Message]:
    return measure_sweeps(job, setup, _prepare)


def _prepare(ggml: Ggml, job: Job, setup: Setup, format: str, shape: Shape, ms: tuple[int, ...]) -> list[Case]:
    sizes = Sizes(*shape)
    causal, copies = job.op == CAUSAL_ATTENTION.name, attention_copies(setup, sizes, format, ms)
    host_rows, (host_k, host_v) = random_queries(sizes, max(ms)), random_keys_and_values(sizes, format)
    ks, vs = (
        ggml.copies(format, sizes.kv_shape, array.blocks if isinstance(array, Quantized) else array, copies)
        for array in (host_k, host_v)
    )
    rows_shape = sizes.heads * max(ms), sizes.d
    (q_buffer, q_rows), (out_buffer, out_rows) = ggml.floats(rows_shape), ggml.floats(rows_shape)
    ggml.write(q_rows, host_rows.astype(np.float32))

    def case(m: int) -> Case:
        answer, mask = Answer(sizes, host_rows, host_k, host_v, m, causal), _mask(ggml, sizes, m) if causal else None

        def node(context: Handle, index: int) -> Handle:
            q = ggml.place(ggml.tensor(context, "F32", sizes.q_shape(m)), q_buffer)
            k, v = ks[index % copies], vs[index % copies]
            no_alibi = no_softcap = 0.0
            out = ggml.make("flash_attn_ext", context, q, k, v, mask, sizes.d**-0.5, no_alibi, no_softcap)
            ggml.make("prec_set_acc", out, _GGML_PREC_F32)
            return ggml.place(out, out_buffer)  # one output makes each node wait for the last

        def out_row(head: int, query: int) -> int:
            return query * sizes.heads + head  # ggml's result is [queries, heads, d]

        def start() -> Callable[[], float]:
            run = ggml.long_graph(node, copies)
            for place in answer.places:
                ggml.write(out_rows, np.full(sizes.d, np.nan, np.float32), 4 * sizes.d * out_row(*place))
            return run

        ggml.graph(node, 2)()  # compiles its pipelines
        error = partial(answer.error, lambda head, query: ggml.read_row(out_rows, sizes.d, out_row(head, query)))
        bytes_moved = sizes.kv_bytes(format) + sizes.q_and_out_bytes(m, item_size=4)
        return Case(job.row(format, sizes, m, job.paths[0]), copies, sizes.flops(m, causal), bytes_moved, start, error)

    return [case(m) for m in ms]


def _mask(ggml: Ggml, sizes: Sizes, m: int) -> Handle:
    """ggml has no causal flag. It skips the tiles of a mask that are all -inf."""
    additive = np.where(sizes.visible(m, np.arange(m)), np.float16(0), np.float16(-np.inf))
    return ggml.copies("F16", additive.shape, additive, 1)[0]
