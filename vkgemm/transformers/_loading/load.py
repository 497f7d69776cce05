"""`load`: transformers builds the model, and we fill it."""

import copy
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, cast

from torch.nn import Module
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

import vkgemm as vg
from vkgemm._backend import kv_type, warn
from vkgemm._checkpoints.formats import checked_format
from vkgemm.torch._device.errors import with_torch_errors
from vkgemm.transformers._compat.trainer import mark_quantized, offer_tokenizer
from vkgemm.transformers._generation.generate import install_generate, takes_our_loop
from vkgemm.transformers._generation.install import install_forward
from vkgemm.transformers._loading.activations import check_activations, round_activations
from vkgemm.transformers._loading.configs import read_config, read_generation_config
from vkgemm.transformers._loading.drafting import Draft, head_for, load_drafts, obstacle_to_drafts, small_model_for
from vkgemm.transformers._loading.memory_budget import CEILINGS, MaxMemory
from vkgemm.transformers._loading.models import load_model, open_weights, outline_of
from vkgemm.transformers._loading.offloading import report_placement
from vkgemm.transformers._loading.options import Options, parse_options
from vkgemm.transformers._loading.placement import budget_for
from vkgemm.transformers._loading.processors import read_processor, why_no_processor
from vkgemm.transformers._loading.sources import Source, open_source
from vkgemm.transformers._loading.tokenizers import read_tokenizer, tokenizer_of
from vkgemm.transformers._training.loss import install_loss
from vkgemm.transformers._training.saving import protect_base

if TYPE_CHECKING:
    from vkgemm.transformers._loading.adapters import Adapter


class Configs(NamedTuple):
    model: PreTrainedConfig
    generation: GenerationConfig


@with_torch_errors
def load(
    name_or_path: str | os.PathLike[str],
    *,
    format: str | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    kv_format: str = "f16",
    max_memory: MaxMemory | None = None,
    draft: Draft = "auto",
    adapter: str | os.PathLike[str] | None = None,
    activations: str | None = None,
    **options: object,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase | ProcessorMixin]:
    """A model on "vk", and its tokenizer, from a GGUF file, a folder or a hub name. `options` are `from_pretrained`'s.

    Quantized weights stay so, and `format` encodes the others. `tokenizer` names one to use in place of the model's.
    `max_memory` is the room on each device, as "12GB" or as a dict by device, and what finds none stays in the host's
    memory. `draft` is what guesses tokens ahead: "auto", "lookup", "mtp", a smaller model's name, or None.
    A vision-language model comes with its processor in the tokenizer's place. `activations="int8"` speeds up a GPU
    with no matrices. With `adapter`, or for an adapter's folder, the model is a `PeftModel`, which passes for its base.
    """
    format = None if format is None else checked_format(format)
    kv_type("kv_format", kv_format, 32)
    asked = parse_options(options)
    budget = budget_for(asked.device_map, max_memory)
    check_activations(activations, budget.limits)
    source = open_source(
        os.fspath(name_or_path), asked.hub, asked.gguf_file, asked.revision, asked.subfolder, asked.trust_remote_code
    )
    source = source if adapter is None else _with_adapter(source, os.fspath(adapter))
    configs = _configs(source, asked)
    addition = None if source.adapter is None else _adapter_of(source, configs.model)
    own = read_tokenizer(source if tokenizer is None else _another_source(tokenizer, asked))
    codec: PreTrainedTokenizerBase | ProcessorMixin = own
    if not why_no_processor(source, configs.model):
        try:
            codec = read_processor(source, None if tokenizer is None else own)
        except vg.UnsupportedError as error:
            warn(f"vkgemm: load gives only a tokenizer, since {error}")
    small = small_model_for(draft, configs.model, own, format, asked)
    weights = open_weights(source, configs.model, format, budget, asked)
    helper = small or head_for(draft, source, weights, configs.model, format)
    with budget.enforced() as ceilings:
        own_budget = budget._replace(set_aside=sum(each.nbytes for each in (helper, addition) if each))
        model = load_model(source, weights, *configs, format, own_budget, asked)
        can_draft = takes_our_loop(model) and not obstacle_to_drafts(model.config)
        if draft not in ("auto", None) and not can_draft:
            raise vg.UnsupportedError(f"load: draft={draft!r} cannot apply, since the model has a generate of its own")
        drafts = load_drafts(helper, model, format, budget) if draft and can_draft else None
    vars(model)[CEILINGS] = ceilings
    report_placement(model)
    if activations:
        round_activations(model)
    install_forward(model, kv_format)
    install_generate(model, drafts)
    _make_ready_to_train(model, source, tokenizer)
    return (cast(PreTrainedModel, addition.on(model)) if addition else model), codec


def unwrapped(model: Module) -> PreTrainedModel:
    """What `load` gave or, in a `PeftModel`, the model that holds the adapter's layers."""
    return next(each for each in model.modules() if isinstance(each, PreTrainedModel))


def adapters_for(name: str, adapters: Sequence[str]) -> list["Adapter"]:
    """Those that `load` would put on this model. None of its weights are read."""
    sources = [_with_adapter(open_source(name), each) for each in adapters]
    return [_adapter_of(each, read_config(each)) for each in sources]


def _with_adapter(source: Source, adapter: str) -> Source:
    if source.adapter:
        raise ValueError(f"{source.adapter!r} is an adapter already; name its base as the model")
    return replace(source, adapter=adapter)


def _adapter_of(source: Source, config: PreTrainedConfig) -> "Adapter":
    """It is refused unless it suits the source's model."""
    from vkgemm.transformers._loading.adapters import read_adapter  # peft is optional, and slow to import

    return read_adapter(source.adapter or "", source.hub).checked_against(outline_of(source, copy.deepcopy(config)))


def _make_ready_to_train(model: PreTrainedModel, source: Source, tokenizer: str | os.PathLike[str] | None) -> None:
    # An adapter records this name, and finds its base by it from any folder.
    name = model.name_or_path = model.config.name_or_path = (
        os.path.abspath(source.name) if source.is_local else source.name
    )
    protect_base(model, source.place())
    if source.gguf is not None or tokenizer is not None:
        offer_tokenizer(name, partial(tokenizer_of, name if tokenizer is None else tokenizer))
    mark_quantized(model, getattr(model, "is_quantized", False))
    install_loss(model)
    os.environ.setdefault("ACCELERATE_TORCH_DEVICE", str(model.device))  # for a loop on accelerate alone


def configs_of(name: str) -> Configs:
    """The configs that `load` gives for this name, with no options. No weights are read."""
    return _configs(open_source(name), Options())


def processor_of(name: str, tokenizer: str | None) -> ProcessorMixin:
    """The processor that `load` gives for these two, or an error that says why it gives none. No weights are read."""
    source = open_source(name)
    if cause := why_no_processor(source, read_config(source)):
        raise vg.UnsupportedError(f"{name!r} cannot see: {cause}")
    return read_processor(source, None if tokenizer is None else tokenizer_of(tokenizer))


def _configs(source: Source, asked: Options) -> Configs:
    """The source's configs, changed by the options that name their fields. Those options leave `asked.others`."""
    if isinstance(asked.config, PreTrainedConfig):
        config = copy.deepcopy(asked.config)
    else:
        config = read_config(source if asked.config is None else _another_source(asked.config, asked))
    changes = {name: asked.others.pop(name) for name in list(asked.others) if hasattr(config, name)}
    config.update(changes)
    generation = read_generation_config(source, config)
    generation.update(**changes)  # such as the ids of special tokens, which both have
    return Configs(config, generation)


def _another_source(name: str | os.PathLike[str], asked: Options) -> Source:
    """A tokenizer's or a config's own source. The model's revision and subfolder mean nothing there."""
    return open_source(os.fspath(name), asked.hub, trusts_code=asked.trust_remote_code)
