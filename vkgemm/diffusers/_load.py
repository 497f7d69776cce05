"""`load`: a pipeline's parts, their formats, and whether they all stay on the device."""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import cast

import torch
from torch.nn import Module

import vkgemm as vg
from vkgemm._backend import GGUFModel
from vkgemm._checkpoints.formats import checked_format
from vkgemm.diffusers import _compat  # noqa: F401  (before diffusers, since it says what to install)

# isort: split
import diffusers

from vkgemm.diffusers._denoiser import denoiser_from
from vkgemm.torch._compat import NAME
from vkgemm.torch._quantization.quantize import encode_matrices
from vkgemm.torch._quantization.tensor import QuantizedTensor
from vkgemm.transformers._loading.memory_budget import Budget, size_text
from vkgemm.transformers._loading.sources import HubOptions, open_source

WORKING_BYTES = 3 * 10**9  # what decoding a picture of 1024 by 1024 takes, beside the weights
_DENOISERS = ("transformer", "unet")
_OWN_OPTIONS = {*HubOptions.__annotations__, "revision", "variant", "use_safetensors"}
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def load(
    name: str | os.PathLike[str],
    *,
    transformer: str | os.PathLike[str] | Module | None = None,
    format: str | None = None,
    max_memory: int | str | None = None,
    dtype: torch.dtype | None = None,
    **options: object,
) -> diffusers.DiffusionPipeline:
    """The pipeline in a folder or on the hub, ready to run on "vk".

    `transformer` is a GGUF file that takes the place of its transformer or UNet. `format` encodes the dense weights of
    that and of the text encoders. If the parts do not all fit, in `max_memory` too, each is on the device only while it
    runs. The other options are those of `from_pretrained`.
    """
    name, device, format = os.fspath(name), torch.device(NAME, 0), format if format is None else checked_format(format)
    old_dtype = options.pop("torch_dtype", None)
    if (dtype := dtype or cast(torch.dtype | None, old_dtype) or torch.bfloat16) not in _DTYPES:
        raise ValueError(f"load: dtype must be one of {', '.join(map(str, _DTYPES))}, not {dtype!r}")
    if isinstance(max_memory, Mapping):
        raise ValueError("load: a pipeline runs on one device, so max_memory is one size, such as '8GB'")
    budget = Budget.of(max_memory, [device], may_leave_out=False)
    hub = cast(HubOptions, {key: options[key] for key in HubOptions.__annotations__ if key in options})
    place: dict[str, object] = {**hub, "revision": options.get("revision")}
    index = diffusers.DiffusionPipeline.load_config(name, **place)
    _check_options(index, options)
    denoiser = next((each for each in _DENOISERS if each in index), None)
    if transformer is not None and (denoiser is None or denoiser in options):
        raise ValueError(f"load: {name} has no transformer or UNet that `transformer` could replace")
    if isinstance(transformer, Module):
        options[str(denoiser)] = transformer
    elif transformer is not None:
        kind = getattr(diffusers, index[denoiser][1])
        with _opened(os.fspath(transformer), name, hub) as file:
            options[str(denoiser)] = denoiser_from(
                file, kind, kind.load_config(name, subfolder=denoiser, **place), dtype
            )

    pipeline: diffusers.DiffusionPipeline = diffusers.DiffusionPipeline.from_pretrained(name, dtype=dtype, **options)
    parts = {key: part for key, part in pipeline.components.items() if isinstance(part, Module)}
    for key, part in parts.items() if format else ():
        for each in _encodable(key, part):
            encode_matrices(each, str(format), stows=True)
    sizes, room = {key: _bytes_of(part) for key, part in parts.items()}, budget.room_on(device)
    if (largest := max(sizes.values(), default=0)) > room:
        raise torch.OutOfMemoryError(
            f"the {max(sizes, key=sizes.__getitem__)} takes {size_text(largest)}, and {budget.describe([device])}. "
            "Name a smaller format, or a smaller GGUF file"
        )
    if sum(sizes.values()) + WORKING_BYTES <= room:
        return pipeline.to(device)
    pipeline.enable_model_cpu_offload(device=device)
    return pipeline


def _check_options(index: Mapping[str, object], options: Mapping[str, object]) -> None:
    """`from_pretrained` would pass over one that it does not know."""
    kind = getattr(diffusers, str(index["_class_name"]), None)
    if kind is None:
        raise vg.UnsupportedError(f"load: diffusers has no pipeline {index['_class_name']!r}")
    if unknown := sorted(options.keys() - _OWN_OPTIONS - inspect.signature(kind).parameters.keys()):
        raise TypeError(f"load: {unknown[0]} is no option of a download, and no part of {kind.__name__}")


def _opened(file: str, name: str, hub: HubOptions) -> GGUFModel:
    """A path, a file in the pipeline's folder, `owner/repository:TAG` or `owner/repository/FILE`."""
    for path in (Path(file), Path(name, file)):
        if path.is_file():
            return vg.load_gguf(path)
    *repository, inside = file.split("/", 2)
    is_tagged = len(repository) == 1 and ":" in inside
    if Path(file).is_absolute() or Path(file).parent.is_dir() or not (is_tagged or len(repository) == 2):
        raise FileNotFoundError(f"load: there is no file {file!r}. On the hub, name it as owner/repository/FILE")
    source = open_source(file, hub) if is_tagged else open_source("/".join(repository), hub, inside)
    assert source.gguf is not None
    return source.gguf


def _encodable(key: str, part: Module) -> list[Module]:
    """A denoiser's layers before and after its blocks are small, and their errors reach the picture directly."""
    if key.startswith("text_encoder"):
        return [part]
    is_dense = not any(isinstance(each, QuantizedTensor) for each in part.parameters())
    blocks = [
        each for each in part.children() if any(isinstance(inner, torch.nn.ModuleList) for inner in each.modules())
    ]
    return blocks if key.startswith(_DENOISERS) and is_dense else []


def _bytes_of(part: Module) -> int:
    tensors = (*part.parameters(), *part.buffers())
    return sum(each.stored_bytes if isinstance(each, QuantizedTensor) else each.nbytes for each in tensors)
