"""Compares `attention` on each path with PyTorch's `scaled_dot_product_attention`, on its float32 math backend."""

from __future__ import annotations

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from bench.engines.cuda import choose_gpu, has_cuda
from bench.engines.ours import open_device
from bench.jobs import Job, Message, Ready, Setup
from vkgemm._bench.attention import ATTENTION
from vkgemm._bench.results import Agreement
from vkgemm._bench.runner import forced_path, restriction_to
from vkgemm._oracle import tolerances
from vkgemm._oracle.reference import row_error

_BATCH, _HEADS = 2, 8
_COMPILE_THREADS = 8


@dataclass(frozen=True)
class Question:
    """The default lengths end in partial tiles."""

    name: str
    dtype: Any = np.float16
    kv_heads: int = _HEADS
    queries: int = 150
    keys: int = 333
    d: int = 64
    dv: int = 64
    causal: bool = False
    mask: Literal["boolean", "additive"] | None = None

    def operands(self) -> tuple[list[NDArray[Any]], NDArray[Any] | None]:
        """q, k and v, and the mask."""
        rng = np.random.default_rng(0)
        shapes = (_HEADS, self.queries, self.d), (self.kv_heads, self.keys, self.d), (self.kv_heads, self.keys, self.dv)
        arrays = [rng.standard_normal((_BATCH, *shape), np.float32).astype(self.dtype) for shape in shapes]
        if self.mask == "boolean":
            return arrays, rng.random((_BATCH, 1, self.queries, self.keys)) < 0.7
        if self.mask == "additive":
            return arrays, rng.standard_normal((1, _HEADS, self.queries, self.keys), np.float32)
        return arrays, None


QUESTIONS = (
    Question("GQA", kv_heads=2, d=128, dv=128),
    Question("GQA, one query", kv_heads=2, queries=1, keys=2000, d=128, dv=128),
    Question("causal, upper left", causal=True),
    Question("boolean mask", mask="boolean"),
    Question("additive mask, float32", np.float32, mask="additive"),
    Question("d = 192, dv = 128", d=192, dv=128),
    Question("bfloat16", ml_dtypes.bfloat16),
)


def attention(job: Job, setup: Setup) -> Iterator[Message]:
    """Nothing is timed, so all the work is done while the other jobs prepare."""
    import torch

    on_gpu = has_cuda(setup)
    version = choose_gpu(setup) if on_gpu else f"PyTorch {torch.__version__} on the CPU"
    device = open_device(setup.selector)
    answers = {question: _pytorch_answer(question, "cuda" if on_gpu else "cpu") for question in QUESTIONS}
    with ThreadPoolExecutor(_COMPILE_THREADS) as pool:
        outcomes = [
            pool.submit(compared, device, question, path, answer)
            for question, answer in answers.items()
            for path in job.paths
        ]
    yield Ready(version)
    yield from (outcome.result() for outcome in outcomes)


def compared(device: vg.Device, question: Question, path: str, answer: NDArray[Any]) -> Agreement:
    arrays, mask = question.operands()
    limit = round(tolerances.ATTENTION + tolerances.rounding(question.dtype), 4)
    outcome = Agreement(question.name, path, "skipped", limit)
    q, k, v = (vg.asarray(array, device=device) for array in arrays)
    try:
        with restriction_to(ATTENTION, path):
            out = vg.attention(q, k, v, mask=mask, causal=question.causal and "upper_left", path=forced_path(path))
    except vg.UnsupportedError as refusal:
        return replace(outcome, reason=str(refusal))
    error = row_error(out.numpy(), answer)
    stored_error = float(f"{error:.3g}") if math.isfinite(error) else None
    return replace(outcome, status="ok" if error <= limit else "wrong", error=stored_error)


def _pytorch_answer(question: Question, place: str) -> NDArray[Any]:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    torch.set_float32_matmul_precision("highest")
    arrays, mask = question.operands()
    q, k, v = (torch.from_numpy(array.astype(np.float32)).to(place) for array in arrays)
    attn_mask = None if mask is None else torch.from_numpy(mask).to(place)
    with sdpa_kernel(SDPBackend.MATH):
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, attn_mask=attn_mask, is_causal=question.causal, enable_gqa=True
        )
    return np.asarray(out.cpu().numpy())
