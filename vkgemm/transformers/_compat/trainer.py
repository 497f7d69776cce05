"""What `Trainer`, TRL and peft's recipes need to be told about our device and our models."""

from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from vkgemm.torch._compat import NAME, Kernel, after_import, patch, wrap

if TYPE_CHECKING:
    from transformers import Trainer

RANDOM_STATE = f"rng_state_{NAME}.pth"  # in a checkpoint
# `prepare_model_for_kbit_training` turns on checkpointing, and keeps the dtypes, only for the quantizers that it knows.
_KNOWN_AS_QUANTIZED = "hqq_quantized"

usual_loss: Callable[..., Tensor] = ForCausalLMLoss
_tokenizers: dict[str, Callable[[], object]] = {}


def has_usual_loss(model: PreTrainedModel) -> bool:
    return LOSS_MAPPING.get(getattr(model, "loss_type", None) or "", usual_loss) is usual_loss


def mark_quantized(model: PreTrainedModel, is_quantized: bool) -> None:
    vars(model)[_KNOWN_AS_QUANTIZED] = is_quantized


def offer_tokenizer(name: str, read: Callable[[], object]) -> None:
    """TRL asks `AutoTokenizer` for the model's name, which may be a GGUF file's."""
    _tokenizers[name] = read


def serve_trainer() -> None:
    after_import(
        "transformers.training_args", lambda module: patch(module, "is_torch_bf16_gpu_available", lambda: True)
    )
    after_import("transformers.trainer", _patch_trainer)


def _patch_trainer(module: ModuleType) -> None:
    from transformers import AutoTokenizer

    def create_accelerator(usual: Kernel, trainer: "Trainer") -> None:
        _follow(trainer, trainer.model)
        usual(trainer)

    def call_model_init(usual: Kernel, trainer: "Trainer", *args: object, **kwargs: object) -> object:
        _follow(trainer, model := usual(trainer, *args, **kwargs))
        return model

    def tokenizer_named(usual: Kernel, /, *args: object, **kwargs: object) -> object:
        is_ours = len(args) == 1 and str(args[0]) in _tokenizers and not any(kwargs.values())
        return _tokenizers[str(args[0])]() if is_ours else usual(*args, **kwargs)

    wrap(module.Trainer, "create_accelerator_and_postprocess", create_accelerator)
    wrap(module.Trainer, "call_model_init", call_model_init)
    wrap(module.Trainer, "_save_rng_state", _save_random_state)
    wrap(module.Trainer, "_load_rng_state", _load_random_state)
    wrap(AutoTokenizer, "from_pretrained", tokenizer_named)


def _follow(trainer: "Trainer", model: object) -> None:
    """The arguments chose a device before they met the model, and accelerate keeps that for the whole process."""
    from accelerate.state import AcceleratorState, PartialState

    arguments, state = trainer.args, PartialState._shared_state
    device = next((each.device for each in model.parameters()), None) if isinstance(model, Module) else None
    if device and device.type == NAME and not arguments.use_cpu and arguments.world_size == 1:
        vars(arguments).update(_setup_devices=device, _n_gpu=1)
    if state and arguments.world_size == 1 and NAME in (arguments.device.type, state["device"].type):
        for each in filter(None, (state, AcceleratorState._shared_state)):
            each["device"] = arguments.device


def _save_random_state(usual: Kernel, trainer: "Trainer", output_dir: str) -> None:
    """Dropout draws on the device, and `Trainer` saves only the generators that it knows."""
    usual(trainer, output_dir)
    if trainer.args.device.type == NAME and trainer.args.world_size == 1:
        torch.save(torch.get_device_module(NAME).get_rng_state(), Path(output_dir, RANDOM_STATE))


def _load_random_state(usual: Kernel, trainer: "Trainer", checkpoint: str | None) -> None:
    usual(trainer, checkpoint)
    if checkpoint and (path := Path(checkpoint, RANDOM_STATE)).is_file():
        torch.get_device_module(NAME).set_rng_state(torch.load(path, weights_only=True))
