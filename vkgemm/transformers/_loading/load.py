"""`load`: transformers builds the model, and we fill it."""

import copy
import os
from typing import NamedTuple

from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

import vkgemm as vg
from vkgemm._backend import kv_type, warn
from vkgemm._checkpoints.formats import checked_format
from vkgemm.torch._device.errors import with_torch_errors
from vkgemm.transformers._generation.generate import install_generate, takes_our_loop
from vkgemm.transformers._generation.install import install_forward
from vkgemm.transformers._loading.activations import check_activations, round_activations
from vkgemm.transformers._loading.configs import read_config, read_generation_config
from vkgemm.transformers._loading.drafting import Draft, head_for, load_drafts, obstacle_to_drafts, small_model_for
from vkgemm.transformers._loading.memory_budget import CEILINGS, MaxMemory
from vkgemm.transformers._loading.models import load_model, open_weights
from vkgemm.transformers._loading.offloading import report_placement
from vkgemm.transformers._loading.options import Options, parse_options
from vkgemm.transformers._loading.placement import budget_for
from vkgemm.transformers._loading.processors import read_processor, why_no_processor
from vkgemm.transformers._loading.sources import Source, open_source
from vkgemm.transformers._loading.tokenizers import read_tokenizer, tokenizer_of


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
    activations: str | None = None,
    **options: object,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase | ProcessorMixin]:
    """A model on "vk", and its tokenizer, from a GGUF file, a folder or a hub name. `options` are `from_pretrained`'s.

    Quantized weights stay so, and `format` encodes the others. `tokenizer` names one to use in place of the model's.
    `max_memory` is the room on each device, as "12GB" or as a dict by device, and what finds none stays in the host's
    memory. `draft` is what guesses tokens ahead: "auto", "lookup", "mtp", a smaller model's name, or None.
    A vision-language model comes with its processor in the tokenizer's place. `activations="int8"` speeds up a GPU
    with no matrices.
    """
    format = None if format is None else checked_format(format)
    kv_type("kv_format", kv_format, 32)
    asked = parse_options(options)
    budget = budget_for(asked.device_map, max_memory)
    check_activations(activations, budget.limits)
    source = open_source(
        os.fspath(name_or_path), asked.hub, asked.gguf_file, asked.revision, asked.subfolder, asked.trust_remote_code
    )
    configs = _configs(source, asked)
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
        own_budget = budget._replace(set_aside=helper.nbytes if helper else 0)
        model = load_model(source, weights, *configs, format, own_budget, asked)
        can_draft = takes_our_loop(model) and not obstacle_to_drafts(model.config)
        if draft not in ("auto", None) and not can_draft:
            raise vg.UnsupportedError(f"load: draft={draft!r} cannot apply, since the model has a generate of its own")
        drafts = load_drafts(helper, model, format, budget) if draft and can_draft else None
    model.name_or_path = model.config.name_or_path = source.name
    vars(model)[CEILINGS] = ceilings
    report_placement(model)
    if activations:
        round_activations(model)
    install_forward(model, kv_format)
    install_generate(model, drafts)
    os.environ.setdefault("ACCELERATE_TORCH_DEVICE", str(model.device))  # or `Trainer` would move it to the CPU
    return model, codec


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
