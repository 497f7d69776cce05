"""What a recorded step may depend on in a model, so that a change such as a new adapter is noticed."""

from typing import Any

import torch

from vkgemm.torch._quantization.tensor import QuantizedTensor

_EVERY_MODULES = set(vars(torch.nn.Module())) - {"training"}
_PLAIN = (bool, int, float, str, type(None))


def snapshot_of(model: Any) -> list[Any] | None:
    """None if a replay would be wrong whatever the snapshot: it would skip a hook, or repeat dropout."""
    facts: list[Any] = [_plain(each) for each in vars(model.config).values()]
    for module in model.modules():
        state = vars(module)
        hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values()) if module is not model else ()
        if module.training or any(not getattr(each, "__module__", "").startswith("transformers.") for each in hooks):
            return None
        facts += id(module), *(_plain(each) for name, each in state.items() if name not in _EVERY_MODULES)
        facts += map(_plain, (*module._parameters.values(), *module._buffers.values()))
    return facts


def _plain(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, torch.Tensor):
        return id(value.handle) if type(value) is QuantizedTensor else value.data_ptr(), value.dtype
    if isinstance(value, list | tuple | dict):
        return [_plain(each) for each in (value.items() if isinstance(value, dict) else value)]
    return id(value)
