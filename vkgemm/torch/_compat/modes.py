"""What PyTorch has switched on in this thread, which changes what an operator must do."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils import _device, _python_dispatch

from vkgemm.torch._compat.operators import KEYS

DispatchMode = _python_dispatch.TorchDispatchMode
without_modes: Callable[[], AbstractContextManager[object]] = _python_dispatch._disable_current_modes
has_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack  # whether a `TorchDispatchMode` watches


def has_function_modes() -> bool:
    """Whether a `TorchFunctionMode` may change results. The one of `torch.device` only places new tensors."""
    modes = _get_current_function_mode_stack() if torch._C._len_torch_function_stack() else ()
    return not all(isinstance(each, _device.DeviceContext) for each in modes)


def is_transformed() -> bool:
    """Whether `vmap`, `jvp` or the like is at work. They need operators for which PyTorch has rules."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def without_autocast() -> AbstractContextManager[None]:
    guard: AbstractContextManager[None] = torch._C._ExcludeDispatchKeyGuard(
        torch._C.DispatchKeySet(KEYS.__members__["AutocastPrivateUse1"])
    )
    return guard


def allows_fused_attention() -> bool:
    """False inside `sdpa_kernel(SDPBackend.MATH)`."""
    return torch._C._get_overrideable_sdp_enabled() or torch._C._get_flash_sdp_enabled()
