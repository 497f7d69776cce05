"""Every private or experimental entry point of PyTorch that the device needs."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

try:
    import torch
except ModuleNotFoundError:
    raise ModuleNotFoundError("vkgemm.torch needs PyTorch: pip install 'vkgemm[torch]'", name="torch") from None

OLDEST = "2.11"
if torch.__version__ < OLDEST:  # which compares as a version
    raise ImportError(f"vkgemm.torch needs PyTorch {OLDEST} or later, not {torch.__version__}")

from torch import _decomp, _prims_common, _tensor_str  # noqa: E402
from torch._dynamo import register_backend  # noqa: E402
from torch._dynamo.backends.common import aot_autograd  # noqa: E402
from torch.utils import _python_dispatch, _pytree, backend_registration  # noqa: E402

NAME = "vk"
Kernel = Callable[..., Any]
map_tree, leaves = _pytree.tree_map, _pytree.tree_leaves
DispatchMode, without_modes = _python_dispatch.TorchDispatchMode, _python_dispatch._disable_current_modes
has_modes = torch._C._len_torch_dispatch_stack  # whether a `TorchDispatchMode` is watching, as in `make_fx`
_KEYS = torch._C.DispatchKey
_GLOBAL_HOOKS = torch.nn.modules.module._global_forward_hooks, torch.nn.modules.module._global_forward_pre_hooks


def claim_backend(module: Any) -> None:
    if (owner := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise ImportError(f"PyTorch has room for one added device in a process, and {owner!r} has taken it")
    backend_registration._setup_privateuseone_for_python_backend(NAME, module)
    # `torch.nn` reads this to choose its fused transformer layers, which need nested tensors.
    backend_registration._privateuse1_backend_name = owner
    # A backend in Python has no other way to offer these to `torch.accelerator`.
    for name, function in _accelerator_calls(module).items():
        setattr(torch._C, f"_accelerator_{name}", function)
    # Printing would otherwise choose its format on the device, element by element and in float64.
    text_of = _tensor_str._tensor_str
    _tensor_str._tensor_str = lambda x, indent: text_of(x.cpu() if x.device.type == NAME else x, indent)


def _accelerator_calls(module: Any) -> dict[str, Kernel]:
    def statistics(index: int) -> dict[str, Any]:
        allocated = {"current": module.memory_allocated(index), "peak": module.max_memory_allocated(index)}
        return {"allocated_bytes.all": allocated, "reserved_bytes.all.current": module.memory_reserved(index)}

    return {
        "synchronizeDevice": module.synchronize,
        "isAllocatorInitialized": lambda: True,
        "emptyCache": module.empty_cache,
        "getDeviceStats": statistics,
        "resetPeakStats": module.reset_peak_memory_stats,
        "resetAccumulatedStats": lambda index: None,  # there are none
        "getMemoryInfo": module.mem_get_info,
    }


def offer_compiler(name: str, lower: Kernel, lower_for_inference: Kernel, decompositions: Kernel) -> None:
    """Each of the two takes a graph of ATen operators with no side effects but its final `copy_`s."""

    def boxed(lower: Kernel) -> Kernel:
        def compiler(graph: Any, example_inputs: Any) -> Kernel:
            run = lower(graph)
            call = functools.partial(run)  # which can have attributes
            vars(call)["_boxed_call"] = True  # its inputs come in one list, which it may empty
            return call

        return compiler

    def backend(graph: Any, example_inputs: Any, **options: Any) -> Any:
        compilers = {"fw_compiler": boxed(lower), "inference_compiler": boxed(lower_for_inference)}
        trace = aot_autograd(**compilers, decompositions=decompositions, keep_inference_input_mutations=True)
        return trace(graph, example_inputs)

    register_backend(backend, name)


class Wrapper(torch.Tensor):  # type: ignore[misc]
    """A tensor with no memory, which can claim any device. A subclass says what operators do with it."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def like(cls, other: Any, device: Any) -> Any:
        return cls._make_wrapper_subclass(cls, other.shape, other.stride(), dtype=other.dtype, device=device)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return NotImplemented


def blank_tensor(dtype: Any, index: int) -> Any:
    if not index:
        return torch._C._acc.create_empty_tensor((0,), dtype)
    torch._C._set_multithreading_enabled(False)  # autograd has a thread for vk:0 alone
    stencil = torch.Tensor._make_wrapper_subclass(Wrapper, (0,), dtype=dtype, device=torch.device(NAME, index))
    return without_data(operator("as_strided"))(stencil, (0,), (1,), 0)


_device = functools.cache(functools.partial(torch.device, NAME))


def storage_at(address: int, nbytes: int, index: int) -> Any:
    """PyTorch never follows the address."""
    return torch._C._construct_storage_from_data_pointer(address, _device(index), nbytes)


def is_dense(tensor: Any) -> bool:
    """It asks nothing of the tensor itself, since a lazy module's parameter would refuse."""
    keys = torch._C._dispatch_keys(tensor)
    return not isinstance(tensor, Wrapper) and any(
        map(keys.has, (_KEYS.CPU, _KEYS.CUDA, _KEYS.XPU, _KEYS.MPS, _KEYS.PrivateUse1))
    )


def without_data(op: Any) -> Kernel:
    """The CPU's kernel, for an operator that changes only sizes, strides or which storage a tensor has."""
    return functools.partial(op._handle.redispatch_boxed, torch._C.DispatchKeySet(_KEYS.CPU))


def composite(op: Any) -> Kernel:
    """PyTorch's own kernel in terms of other operators, which ours has replaced."""
    is_implicit = op.has_kernel_for_dispatch_key(_KEYS.CompositeImplicitAutograd)
    key = _KEYS.CompositeImplicitAutograd if is_implicit else _KEYS.CompositeExplicitAutograd
    return functools.partial(op._op_dk, key)


def backend_operators(is_wanted: Callable[[Any], bool]) -> Iterator[Any]:
    """Those of which the CPU has a kernel of its own. One that has steps for other devices comes only if wanted."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and has_kernel(name, "CPU"):
            op = operator(name.removeprefix("aten::"))
            if not has_kernel(name, "CompositeImplicitAutograd") or is_wanted(op):
                yield op


def operator(name: str) -> Any:
    family, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, family), overload or "default")


def schema_of(op: Any) -> Any:
    return op._schema


def decomposition_of(op: Any) -> Kernel | None:
    found: Kernel | None = _decomp.decomposition_table.get(op)
    return found


def core_decompositions() -> dict[Any, Kernel]:
    def at_rest(*args: Any) -> Any:
        return batch_norm(*args[:5], False, *args[5:])[:3]

    batch_norm = _decomp.decomposition_table[training := operator("_native_batch_norm_legit_functional")]
    batch_norms = {training: batch_norm, operator("_native_batch_norm_legit_no_training"): at_rest}
    return {**_decomp.core_aten_decompositions(), **batch_norms}


def promoted_dtype(*operands: Any) -> Any:
    kind = _prims_common.ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
    return _prims_common.elementwise_dtypes(*operands, type_promotion_kind=kind)[1]


def without_autocast() -> AbstractContextManager[None]:
    guard: AbstractContextManager[None] = torch._C._ExcludeDispatchKeyGuard(
        torch._C.DispatchKeySet(_KEYS.AutocastPrivateUse1)
    )
    return guard


def allows_fused_attention() -> bool:
    """It does not inside `sdpa_kernel(SDPBackend.MATH)`."""
    return bool(torch._C._get_overrideable_sdp_enabled() or torch._C._get_flash_sdp_enabled())


def is_bare(module: Any) -> bool:
    """Whether a call of the module is one of its class's `forward`, and nothing more."""
    facts = vars(module)
    has_hooks = facts["_forward_hooks"] or facts["_forward_pre_hooks"] or any(_GLOBAL_HOOKS)
    return not (has_hooks or "forward" in facts or "_compiled_call_impl" in facts)


def is_transformed() -> bool:
    """Whether `vmap`, `jvp` or the like is at work. They need operators for which PyTorch has rules."""
    return bool(torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0)


def work_of(future: Any) -> Any:
    """What an operator of `torch.distributed` gives, to be waited for."""
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()
