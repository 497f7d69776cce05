"""What the device touches of diffusers, which it never imports: its list of devices that lack float64."""

import sys

import torch

from vkgemm.torch._compat.backend import NAME


def decline_float64() -> None:
    """Makes diffusers build its rope tables in float32, as it does on Apple's GPUs. Before its import this does nothing."""
    lacking = getattr(sys.modules.get("diffusers.utils.torch_utils"), "_DTYPE_UNSUPPORTED_DEVICES", None)
    if lacking and NAME not in lacking[torch.float64]:
        lacking[torch.float64] |= {NAME}
