"""The claim on PyTorch's one added device, and the patches for what a backend in Python cannot register."""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import _tensor_str
from torch.utils import backend_registration

from vkgemm.torch._compat.operators import Kernel, patch

NAME = "vk"


def claim_backend(module: ModuleType) -> None:
    """Makes the module `torch.vk`."""
    if (owner := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise ImportError(f"PyTorch has room for one added device in a process, and {owner!r} has taken it")
    # Checkpointing saves the random state only of a device that says it is initialized, and seeding asks about forks.
    vars(module).update(_initialized=True, _is_in_bad_fork=lambda: False)
    backend_registration._setup_privateuseone_for_python_backend(NAME, module)
    # `torch.nn` reads this to choose its fused transformer layers, which need nested tensors.
    patch(backend_registration, "_privateuse1_backend_name", owner)
    # A backend in Python has no other way to offer these to `torch.accelerator`.
    for name, function in _accelerator_calls(module).items():
        patch(torch._C, f"_accelerator_{name}", function)
    # Printing would otherwise choose its format on the device, element by element and in float64.
    text_of: Kernel = _tensor_str._tensor_str
    patch(_tensor_str, "_tensor_str", lambda x, indent: text_of(x.cpu() if x.device.type == NAME else x, indent))


def _accelerator_calls(module: ModuleType) -> dict[str, Kernel]:
    def statistics(index: int) -> dict[str, object]:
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


def serve_bare_storages(allocate: Callable[[int, torch.device], torch.UntypedStorage]) -> None:
    """For storages with no tensor, as `torch.load` makes. PyTorch would call an allocator that is not there."""
    kind = torch.UntypedStorage
    make: Callable[..., torch.UntypedStorage] = kind.__new__
    make_empty: Kernel = kind.new
    swap_bytes: Kernel = kind.byteswap

    def new(kind: type[torch.UntypedStorage], *args: object, **kwargs: object) -> object:
        device = kwargs.get("device")
        if not isinstance(device, str | torch.device) or torch.device(device).type != NAME:
            return make(kind, *args, **kwargs)
        if isinstance(size := args[0] if args else 0, int):
            return allocate(size, torch.device(device))
        return make(kind, *args).to(device=torch.device(device))

    def byteswap(storage: torch.UntypedStorage, dtype: torch.dtype) -> None:
        host = storage.cpu() if storage.device.type == NAME else storage  # PyTorch would follow our made-up address
        swap_bytes(host, dtype)
        if host is not storage:
            storage.copy_(host)

    patch(kind, "__new__", staticmethod(new))
    patch(kind, "byteswap", byteswap)
    patch(kind, "new", lambda old: allocate(0, old.device) if old.device.type == NAME else make_empty(old))
