"""Every private or experimental name of PyTorch that the device needs, and every patch of another library.

tests/torch/test_compat.py holds each to what we assume of it.
"""

from vkgemm.torch._compat import version  # noqa: F401  (first, since the others import what an old PyTorch lacks)

# isort: split
from vkgemm.torch._compat.backend import NAME, claim_backend, serve_bare_storages
from vkgemm.torch._compat.compiler import (
    RUN_AND_SAVE_RNG_STATE,
    RUN_WITH_RNG_STATE,
    GraphRunner,
    core_decompositions,
    has_side_effect,
    is_same,
    offer_compiler,
    split_graph,
    traced_by_autograd,
    written_inputs,
)
from vkgemm.torch._compat.diffusers import is_of_diffusers, serve_diffusers
from vkgemm.torch._compat.distributed import Receive, serve_receives, work_of
from vkgemm.torch._compat.imports import after_import
from vkgemm.torch._compat.modes import (
    DispatchMode,
    allows_fused_attention,
    has_function_modes,
    has_modes,
    is_in_backward,
    is_transformed,
    without_autocast,
    without_modes,
)
from vkgemm.torch._compat.modules import (
    GLOBAL_FORWARD_HOOKS,
    after_moves,
    call_in_full,
    call_override,
    children_of,
    forward_hooks_of,
    is_bare,
    override_call,
    tables_of,
)
from vkgemm.torch._compat.operators import (
    Kernel,
    OpOverload,
    backend_operators,
    composite,
    decomposition_of,
    leaves,
    map_tree,
    operator,
    patch,
    promoted_dtype,
    schema_of,
    without_data,
    wrap,
)
from vkgemm.torch._compat.peft import Lora, adapted_by, is_lora_linear, merged_count, plain_lora_of, serve_peft
from vkgemm.torch._compat.safetensors import serve_safetensors
from vkgemm.torch._compat.tensors import Wrapper, assert_later, blank_tensor, is_dense, storage_at
from vkgemm.torch._compat.transformers import (
    kernel_functions_of,
    kernel_name_of,
    serve_stop_checks,
)

__all__ = [
    "GLOBAL_FORWARD_HOOKS",
    "NAME",
    "RUN_AND_SAVE_RNG_STATE",
    "RUN_WITH_RNG_STATE",
    "DispatchMode",
    "GraphRunner",
    "Kernel",
    "Lora",
    "OpOverload",
    "Receive",
    "Wrapper",
    "adapted_by",
    "after_import",
    "after_moves",
    "allows_fused_attention",
    "assert_later",
    "backend_operators",
    "blank_tensor",
    "call_in_full",
    "call_override",
    "children_of",
    "claim_backend",
    "composite",
    "core_decompositions",
    "decomposition_of",
    "forward_hooks_of",
    "has_function_modes",
    "has_modes",
    "has_side_effect",
    "is_bare",
    "is_dense",
    "is_in_backward",
    "is_lora_linear",
    "is_of_diffusers",
    "is_same",
    "is_transformed",
    "kernel_functions_of",
    "kernel_name_of",
    "leaves",
    "map_tree",
    "merged_count",
    "offer_compiler",
    "operator",
    "override_call",
    "patch",
    "plain_lora_of",
    "promoted_dtype",
    "schema_of",
    "serve_bare_storages",
    "serve_diffusers",
    "serve_peft",
    "serve_receives",
    "serve_safetensors",
    "serve_stop_checks",
    "split_graph",
    "storage_at",
    "tables_of",
    "traced_by_autograd",
    "without_autocast",
    "without_data",
    "without_modes",
    "work_of",
    "wrap",
    "written_inputs",
]
