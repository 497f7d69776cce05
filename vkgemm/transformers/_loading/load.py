"""`load`: transformers builds the model, and we fill it."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from transformers.integrations.gguf.utils import is_gguf_arch_supported

import vkgemm as vg
from vkgemm._checkpoints.formats import checked_format
from vkgemm._ops.kv_cache import kv_type
from vkgemm.transformers import _layers
from vkgemm.transformers._generation.runner import Stepper
from vkgemm.transformers._loading.gguf_config import config_of
from vkgemm.transformers._loading.gguf_tensors import as_stored, tensors_for
from vkgemm.transformers._loading.host_weights import Abandoned
from vkgemm.transformers._loading.memory_budget import check_room, size_in
from vkgemm.transformers._loading.placement import device_map_for, devices_in
from vkgemm.transformers._loading.quantizer import Storage
from vkgemm.transformers._loading.tokenizers import tokenizer_of

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")
_SIXTEEN_BITS = {torch.float16: "F16", torch.bfloat16: "BF16"}


class _Unread:
    """transformers takes `[...]` of each tensor just when it needs it."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self._read = read

    def __getitem__(self, _: Any) -> Any:
        return self._read()


def load(
    name_or_path: str | os.PathLike[str],
    *,
    format: str | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    kv_format: str = "f16",
    **options: Any,
) -> tuple[Any, Any]:
    """A model on "vk", and its tokenizer, from a GGUF file, a folder or a hub name. `options` go to `from_pretrained`.

    Quantized weights stay so, and `format` encodes the others. `tokenizer` names one to use in place of the model's.
    """
    format = None if format is None else checked_format(format)
    kv_type("kv_format", kv_format, 32)
    source, hub = os.fspath(name_or_path), {name: options.pop(name) for name in HUB_OPTIONS if name in options}
    if file_name := options.pop("gguf_file", None):
        source = transformers.utils.cached_file(source, file_name, **hub)
    is_gguf = _is_gguf(source)
    file = vg.load_gguf(source) if is_gguf else None
    trust = {"trust_remote_code": options.get("trust_remote_code", False)}
    config = options.pop("config", None) or (
        config_of(Path(source)) if is_gguf else transformers.AutoConfig.from_pretrained(source, **hub, **trust)
    )
    config.update({name: options.pop(name) for name in list(options) if name != "dtype" and hasattr(config, name)})
    text_codec = (
        tokenizer_of(source, **hub, **trust) if tokenizer is None else tokenizer_of(os.fspath(tokenizer), **trust)
    )
    model = _loaded(source, file, config, format, hub, options)
    model.name_or_path = model.config.name_or_path = source
    Stepper.install(model, kv_format)
    os.environ.setdefault("ACCELERATE_TORCH_DEVICE", str(model.device))  # or `Trainer` would move it to the CPU
    return model, text_codec


def configs_of(source: str) -> tuple[Any, Any]:
    """The model's, and its generation config."""
    is_gguf = _is_gguf(source)
    config = (
        config_of(Path(source)) if is_gguf else transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    )
    return config, _generation_config(None if is_gguf else source, config, {})


def _is_gguf(source: str) -> bool:
    is_gguf = Path(source).is_file() or source.lower().endswith(".gguf")
    if not (is_gguf or Path(source).is_dir() or re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source)):
        raise FileNotFoundError(f"there is no file or folder {source!r}, and it is not a hub name")
    return is_gguf


def _loaded(source: str, file: Any, config: Any, format: str | None, hub: Any, options: dict[str, Any]) -> Any:
    devices = devices_in(device_map := options.pop("device_map", None))
    dtype = options.pop("dtype", options.pop("torch_dtype", None))
    is_quantized = any([vars(each).pop("quantization_config", None) for each in (config, config.get_text_config())])  # noqa: C419
    is_trainable = dtype is not None and not (file or is_quantized or format)
    stored_format = _SIXTEEN_BITS.get(config.dtype)
    if dtype == "auto":
        dtype = config.dtype
    family = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        empty = family.from_config(
            config, dtype=dtype or torch.float32, trust_remote_code=options.get("trust_remote_code", False)
        )
    if format or not (file or is_quantized):  # before a download
        check_room(empty, size_in(empty, None if is_trainable else format or stored_format), devices)
    defaults = {
        "dtype": empty.dtype,
        "config": empty.config,
        "device_map": device_map_for(empty, device_map),
        "use_kernels": False,
    }
    defaults |= _layers.implementations_for(empty)
    readers, gguf_names = _readers(source, file, empty, format, hub, devices)
    if not is_trainable:
        defaults["quantization_config"] = Storage(
            format=format or (stored_format if readers is None else None), gguf_names=gguf_names
        )
    if readers is not None and not is_trainable:
        defaults["generation_config"] = _generation_config(None if file else source, empty.config, hub)
        defaults["state_dict"] = {name: _Unread(read) for name, read in readers.items()}
    try:
        origin = None if "state_dict" in defaults else source
        model, report = type(empty).from_pretrained(origin, **hub, **defaults | options, output_loading_info=True)
    except Abandoned as carrier:
        raise carrier.args[0] from None
    # transformers would go on with random weights, or without some. AWQ may scale a layer's activations.
    unused = [name for name in report["unexpected_keys"] if file or name.endswith(".act.scales")]
    for problem, names in (("lacks", sorted(report["missing_keys"])), ("has no use for", sorted(unused))):
        if names:
            raise ValueError(f"{source!r}: as a {type(model).__name__}, it {problem} {len(names)} tensors: {names[:3]}")
    return model


def _readers(source: str, file: Any, model: Any, format: str | None, hub: Any, devices: Any) -> tuple[Any, str | None]:
    """None for a checkpoint that is not in safetensors. Then any GGUF architecture that transformers renames itself."""
    if file is None:
        folder = Path(source)
        if not folder.is_dir():
            folder = Path(
                huggingface_hub.snapshot_download(source, allow_patterns=["*.json", "model*.safetensors"], **hub)
            )
        if not any(folder.glob("*.safetensors*")):
            return None, None
        tensors = vg.load_safetensors(folder)
        check_room(model, 0 if format else tensors.nbytes, devices)
        return as_stored(tensors, devices[0]), None
    check_room(model, 0 if format else sum(each.nbytes for each in file.values()), devices)
    architecture = file.metadata["general.architecture"]
    if is_gguf_arch_supported(architecture):
        return as_stored(file, devices[0]), architecture
    return tensors_for(model, file, devices[0]), None


def _generation_config(source: str | None, config: Any, hub: Any) -> Any:
    name, kind = transformers.utils.GENERATION_CONFIG_NAME, transformers.GenerationConfig
    if source and transformers.utils.cached_file(source, name, _raise_exceptions_for_missing_entries=False, **hub):
        return kind.from_pretrained(source, **hub)
    return kind.from_model_config(config)
