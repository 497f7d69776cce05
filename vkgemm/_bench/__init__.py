"""Benchmarks: a workload sets up the calls of one operation, and the runner times and checks them."""

from vkgemm._bench.attention import ATTENTION, CAUSAL_ATTENTION
from vkgemm._bench.experts import MOE_LINEAR
from vkgemm._bench.linear import LINEAR, MATMUL
from vkgemm._bench.results import Results, Row, read_results
from vkgemm._bench.runner import AUTOMATIC, run_benchmark
from vkgemm._bench.scaled import SCALED_MM
from vkgemm._bench.workload import Sweep

WORKLOADS = {
    workload.name: workload for workload in (LINEAR, MATMUL, MOE_LINEAR, SCALED_MM, ATTENTION, CAUSAL_ATTENTION)
}

__all__ = ["AUTOMATIC", "WORKLOADS", "Results", "Row", "Sweep", "read_results", "run_benchmark"]
