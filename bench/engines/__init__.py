"""What runs each job, by engine and operation.

Each is a generator. It uploads and compiles, yields `Ready`, and then measures, yielding each result.
"""

from collections.abc import Callable, Iterator

from bench.engines import (
    agreement,
    cublas,
    ggml_attention,
    ggml_experts,
    ggml_linear,
    host,
    ours,
    torch_attention,
    torch_int4,
)
from bench.jobs import Job, Message, Setup

ENGINES: dict[tuple[str, str], Callable[[Job, Setup], Iterator[Message]]] = {
    ("vkgemm", "ceilings"): ours.ceilings,
    ("vkgemm", "host"): host.figures,
    ("vkgemm", "linear"): ours.workload,
    ("ggml", "linear"): ggml_linear.linear,
    ("cublas", "linear"): cublas.linear,
    ("torch", "linear"): torch_int4.linear,
    ("vkgemm", "scaled_mm"): ours.workload,
    ("vkgemm", "moe_linear"): ours.workload,
    ("ggml", "moe_linear"): ggml_experts.moe_linear,
    ("vkgemm", "attention"): ours.workload,
    ("ggml", "attention"): ggml_attention.attention,
    ("torch", "attention"): torch_attention.attention,
    ("vkgemm", "causal_attention"): ours.workload,
    ("ggml", "causal_attention"): ggml_attention.attention,
    ("torch", "causal_attention"): torch_attention.attention,
    ("torch", "agreement"): agreement.attention,
}
