"""The options of `from_pretrained` that `load` applies itself, and those that it must refuse."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import cast

import torch
from transformers import PreTrainedConfig

import vkgemm as vg
from vkgemm.transformers._loading.placement import DeviceMap
from vkgemm.transformers._loading.sources import HubOptions

_NO_DISK = "`max_memory` places the weights, and none go to disk"
_REFUSED = {
    "quantization_config": "`format` chooses how dense weights are encoded",
    "state_dict": "the weights come from the checkpoint",
    "output_loading_info": "a missing tensor is an error",
    "proxies": "the hub's client takes them from the environment",
    **dict.fromkeys(("offload_folder", "offload_buffers", "offload_state_dict"), _NO_DISK),
}


@dataclass(frozen=True)
class Options:
    """Each field but `hub` and `others` is the option of its name."""

    hub: HubOptions = field(default_factory=HubOptions)
    others: dict[str, object] = field(default_factory=dict)  # for the config, or else for `from_pretrained`
    gguf_file: str | None = None
    revision: str | None = None
    subfolder: str = ""
    variant: str | None = None
    use_safetensors: bool | None = None
    trust_remote_code: bool = False
    config: PreTrainedConfig | str | Path | None = None
    dtype: torch.dtype | str | None = None
    device_map: DeviceMap = None


def parse_options(given: Mapping[str, object]) -> Options:
    others = dict(given)
    for name, reason in _REFUSED.items():
        refuse(others, [name], f"is not supported, since {reason}")
        others.pop(name, None)
    if (old_dtype := others.pop("torch_dtype", None)) is not None and others.get("dtype") is None:
        others["dtype"] = old_dtype

    def taken(names: Iterable[str]) -> dict[str, object]:
        return {name: value for name in names if (value := others.pop(name, None)) is not None}

    hub, own = cast(HubOptions, taken(HubOptions.__annotations__)), taken(each.name for each in fields(Options)[2:])
    return Options(hub, others, **own)  # type: ignore[arg-type]  # those who use each option check it


def refuse(options: Mapping[str, object], names: Iterable[str], complaint: str) -> None:
    """Refuse the first of these options that is set."""
    for name in names:
        if options.get(name):
            raise vg.UnsupportedError(f"load: {name} {complaint}")
