"""`attention` on PyTorch's `scaled_dot_product_attention`, in float16. A row's path names the backend."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from bench.engines.cuda import capture_result, choose_gpu
from bench.engines.peer import Case, attention_copies, measure_cases
from bench.jobs import Job, Message, Ready, Setup
from vkgemm._bench import Row
from vkgemm._bench.attention import CAUSAL_ATTENTION, Answer, Sizes, random_keys_and_values, random_queries

_BACKENDS = {"flash2": "FLASH_ATTENTION", "cudnn": "CUDNN_ATTENTION"}


def attention(job: Job, setup: Setup) -> Iterator[Message]:
    import torch

    version = choose_gpu(setup)
    prepared = [
        case for sweep in job.sweeps for shape in sweep.shapes for case in _prepare(job, setup, Sizes(*shape), sweep.ms)
    ]
    torch.cuda.synchronize()
    yield Ready(version)
    yield from (refused for refused in prepared if isinstance(refused, Row))
    yield from measure_cases(setup, [case for case in prepared if isinstance(case, Case)])


def _prepare(job: Job, setup: Setup, sizes: Sizes, ms: tuple[int, ...]) -> Iterator[Case | Row]:
    import torch

    causal = job.op == CAUSAL_ATTENTION.name
    host_rows, (host_k, host_v) = random_queries(sizes, max(ms)), random_keys_and_values(sizes, "F16")
    rows, k, v = (torch.from_numpy(array).cuda() for array in (host_rows, host_k, host_v))
    copies = [(k, v)] + [(k.clone(), v.clone()) for _ in range(1, attention_copies(setup, sizes, "F16", ms))]
    for m in ms:
        q, answer = rows[: sizes.heads * m].view(sizes.q_shape(m)), Answer(sizes, host_rows, host_k, host_v, m, causal)
        for backend in job.paths:
            row = job.row("F16", sizes, m, backend)
            if causal and m != sizes.keys:
                yield replace(row, reason="PyTorch's causal mask is another one unless the lengths are equal")
                continue
            try:
                start, read_row = _capture(backend, q, copies, causal)
            except RuntimeError as refusal:  # a backend takes only some GPUs and head sizes
                yield replace(row, reason=" ".join(str(refusal).split())[:200])
                continue
            bytes_moved = sizes.kv_bytes("F16") + sizes.q_and_out_bytes(m)
            yield Case(row, len(copies), sizes.flops(m, causal), bytes_moved, start, partial(answer.error, read_row))


def _capture(
    backend: str, q: Any, copies: list[tuple[Any, Any]], causal: bool
) -> tuple[Callable[[], Callable[[], float]], Callable[[int, int], Any]]:
    """A `Case`'s `start`, and what reads a row of the output."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def attend(copy: int) -> Any:
        k, v = copies[copy]
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)

    with sdpa_kernel(getattr(SDPBackend, _BACKENDS[backend])):
        start, out = capture_result(attend, len(copies))
    return start, lambda head, query: out[0, head, query].cpu().numpy()
