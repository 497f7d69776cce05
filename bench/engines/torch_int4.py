"""`linear` on PyTorch's CUDA int4 kernel, `_weight_int4pack_mm`: bfloat16 scales, activations and results."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from bench.engines.cuda import capture_result, choose_gpu
from bench.engines.peer import Case, copies_for, measure_cases
from bench.jobs import Job, Message, Ready, Setup
from vkgemm._bench.linear import answers, random_activations
from vkgemm._bench.workload import Shape
from vkgemm._weights.formats import GROUP_FORMATS
from vkgemm._weights.samples import random_weights

_INNER_K_TILES = 8
_N_MULTIPLE, _K_MULTIPLE = 8, 16 * _INNER_K_TILES


def linear(job: Job, setup: Setup) -> Iterator[Message]:
    import torch

    version = choose_gpu(setup)
    cases, refused = [], []
    for sweep in job.sweeps:
        for n, k in sweep.shapes:
            for format in sweep.formats:
                if n % _N_MULTIPLE or k % _K_MULTIPLE:
                    reason = f"PyTorch's int4 kernel needs multiples of {_N_MULTIPLE} for n and {_K_MULTIPLE} for k"
                    refused += [replace(job.row(format, (n, k), m), reason=reason) for m in sweep.ms]
                else:
                    cases += _prepare(job, setup, format, (n, k), sweep.ms)
    torch.cuda.synchronize()
    yield Ready(version)
    yield from refused
    yield from measure_cases(setup, cases)


def in_torch_layout(weights: vg.Quantized) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
    """Codes `[n, k / 2]`, the even one in the high nibble, and `[groups, n, 2]` for w = (code - 8) * scale + offset."""
    format, n = GROUP_FORMATS[weights.format], weights.shape[0]
    blocks = weights.blocks.reshape(n, -1, format.gguf_bytes)
    headers, codes = blocks[..., : format.block_bytes], blocks[..., format.block_bytes :].reshape(n, -1)
    scales, zeros = headers.copy().view(f"<f{format.block_bytes // 2}").astype(np.float32).T
    swapped = np.asarray((codes << 4) | (codes >> 4), np.uint8)
    return swapped, np.ascontiguousarray(np.stack([scales, (8 - zeros) * scales], axis=-1))


def _prepare(job: Job, setup: Setup, format: str, shape: Shape, ms: tuple[int, ...]) -> list[Case]:
    import torch

    n, k = shape
    host_x, host_weights = random_activations(max(ms), k), random_weights(format, shape)
    assert isinstance(host_weights, vg.Quantized)
    answer_for, group_size = answers(host_x, host_weights), GROUP_FORMATS[format].block_weights
    whole_x = torch.from_numpy(host_x).cuda().bfloat16()
    codes, scales = (torch.from_numpy(array).cuda() for array in in_torch_layout(host_weights))
    packed, scales = torch._convert_weight_to_int4pack(codes, _INNER_K_TILES), scales.bfloat16()
    copies = [(packed.clone(), scales.clone()) for _ in range(copies_for(setup, host_weights.nbytes))]

    def case(m: int) -> Case:
        x = whole_x[:m]

        def multiply(copy: int) -> Any:
            its_codes, its_scales = copies[copy]
            return torch._weight_int4pack_mm(x, its_codes, group_size, its_scales)

        start, out = capture_result(multiply, len(copies))
        error = partial(answer_for(m).error, lambda row: out[row].float().cpu().numpy())
        bytes_moved = host_weights.nbytes + 2 * m * (n + k)
        return Case(job.row(format, shape, m), len(copies), 2 * m * n * k, bytes_moved, start, error)

    return [case(m) for m in ms]
