"""Dynamo, AOTAutograd and the experimental parts of `torch.fx`."""

import functools
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import _decomp
from torch._dynamo import register_backend
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch._prims import rng_prims
from torch.fx import GraphModule, node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.passes.split_module import split_module

from vkgemm.torch._compat.operators import Kernel, OpOverload, operator

GraphRunner = Callable[[list[object]], object]  # takes a graph's inputs in one list
Lowering = Callable[[GraphModule], GraphRunner]

# The steps by which a checkpointed draw saves the random state, and its recomputation restores it.
RUN_AND_SAVE_RNG_STATE: Kernel = rng_prims.run_and_save_rng_state
RUN_WITH_RNG_STATE: Kernel = rng_prims.run_with_rng_state
has_side_effect: Callable[[Kernel], object] = node.has_side_effect


def offer_compiler(name: str, backend: Callable[[GraphModule, Sequence[object]], Kernel]) -> None:
    def compile_graph(graph: GraphModule, example_inputs: Sequence[object], **options: object) -> Kernel:
        return backend(graph, example_inputs)

    cast(Kernel, register_backend)(compile_graph, name)


def traced_by_autograd(
    graph: GraphModule,
    example_inputs: Sequence[object],
    for_training: Lowering,
    for_inference: Lowering,
    decompositions: dict[OpOverload, Kernel],
) -> Kernel:
    """Compiles Dynamo's graph. Each lowering gets ATen operators with no side effects but their final `copy_`s."""

    def boxed(lower: Lowering) -> Kernel:
        def compiler(graph: GraphModule, example_inputs: object) -> Kernel:
            call = functools.partial(lower(graph))  # which can have attributes
            vars(call)["_boxed_call"] = True  # its inputs come in one list, which it may empty
            return call

        return compiler

    compilers = {"fw_compiler": boxed(for_training), "inference_compiler": boxed(for_inference)}
    trace: Callable[..., Kernel] = aot_autograd(
        **compilers, decompositions=decompositions, keep_inference_input_mutations=True
    )
    return trace(graph, example_inputs)


def written_inputs(graph: GraphModule) -> list[int]:
    """The places of the inputs that Dynamo's graph writes, once it has been traced. A few more may be among them."""
    facts = TracingContext.get().fw_metadata
    if facts and not any(each.mutates_data for each in facts.input_info):
        return []
    # Fake tensors count their writes from 0, but under `inference_mode` those of views start at 1.
    values = (each.meta.get("example_value") for each in graph.graph.find_nodes(op="placeholder"))
    return [place for place, each in enumerate(values) if isinstance(each, torch.Tensor) and each._version]


def split_graph(module: GraphModule, runs: Sequence[Sequence[node.Node]]) -> GraphModule:
    """The same steps in the same order, with a child module for each run of them."""
    places = {each: place for place, run in enumerate(runs) for each in run}
    return split_module(module, module, places.__getitem__, keep_original_order=True)


def core_decompositions() -> dict[OpOverload, Kernel]:
    """PyTorch's steps for the operators outside its core set, and for batch norm."""

    def at_rest(*args: object) -> object:
        return batch_norm(*args[:5], False, *args[5:])[:3]

    batch_norm = _decomp.decomposition_table[training := operator("_native_batch_norm_legit_functional")]
    batch_norms = {training: batch_norm, operator("_native_batch_norm_legit_no_training"): at_rest}
    return {**_decomp.core_aten_decompositions(), **batch_norms}


def is_same(a: object, b: object) -> bool:
    """Whether two sizes or shapes are equal, whatever their symbols turn out to be."""
    return statically_known_true(sym_eq(a, b))
