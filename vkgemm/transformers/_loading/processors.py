"""The processor of a vision-language model. It takes the tokenizer's place, so it also takes the tokenizer's calls."""

import functools
from collections.abc import Callable
from importlib.util import find_spec
from typing import cast

from transformers import AutoProcessor, PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin

import vkgemm as vg
from vkgemm._backend import quote
from vkgemm.transformers._loading.configs import takes_images
from vkgemm.transformers._loading.sources import Source
from vkgemm.transformers._loading.tokenizers import taking_strings

_PACKAGES = {"Pillow": "PIL", "torchvision": "torchvision"}
_FILES = ("processor_config.json", "preprocessor_config.json")
_SETTINGS = {"padding_side", "truncation_side", "model_max_length", *PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES}


def why_no_processor(source: Source, config: PreTrainedConfig) -> str | None:
    if source.gguf is not None:
        return "only the text of a GGUF model loads"
    if not takes_images(config):
        return "it has no vision tower"
    return None if any(map(source.holds, _FILES)) else f"it has no {' or '.join(_FILES)}"


def read_processor(source: Source, other: PreTrainedTokenizerBase | None) -> ProcessorMixin:
    """`other` replaces its tokenizer."""
    given = {} if other is None else {"tokenizer": other}
    try:
        processor = source.read_with(functools.partial(AutoProcessor.from_pretrained, **given))
    except (ImportError, OSError, ValueError) as error:  # transformers has either of two for a missing package
        missing = " and ".join(name for name, module in _PACKAGES.items() if not find_spec(module))
        remedy = f'. For {missing}, run pip install ".[vision]" in vkgemm\'s clone' * bool(missing)
        cause = quote(" ".join(str(error).split()))
        raise vg.UnsupportedError(f"the processor of {source.name!r} does not load ({cause}){remedy}") from error
    if not isinstance(processor, ProcessorMixin):
        raise vg.UnsupportedError(f"{source.name!r} names no processor of images and text")
    tokenizer = tokenizer_in(processor)
    template = (None if other is None else other.chat_template) or processor.chat_template or tokenizer.chat_template
    processor.chat_template = tokenizer.chat_template = taking_strings(tokenizer, template)
    return _also_tokenizer(type(processor), vars(processor))


def tokenizer_in(codec: PreTrainedTokenizerBase | ProcessorMixin) -> PreTrainedTokenizerBase:
    return cast(PreTrainedTokenizerBase, vars(codec)["tokenizer"]) if isinstance(codec, ProcessorMixin) else codec


class _AlsoTokenizer:
    """Only calls that a processor would refuse, or could make no sense of, become the tokenizer's."""

    tokenizer: PreTrainedTokenizerBase
    _kind: type[ProcessorMixin]

    def __call__(self, *args: object, **kwargs: object) -> object:
        """A processor's first argument is the images."""
        first = args[0][0] if args and isinstance(args[0], list | tuple) and args[0] else next(iter(args), None)
        if isinstance(first, str) and len(args) == 1 and "text" not in kwargs:
            return cast(Callable[..., object], self.tokenizer)(*args, **kwargs)
        return cast(Callable[..., object], self._kind.__call__)(self, *args, **kwargs)

    def apply_chat_template(self, *args: object, **kwargs: object) -> object:
        """A processor would give text, though tensors are asked for."""
        if kwargs.get("return_tensors") and "tokenize" not in kwargs:
            kwargs = {"tokenize": True, "return_dict": True} | kwargs
        return cast(Callable[..., object], self._kind.apply_chat_template)(self, *args, **kwargs)

    def __getattr__(self, name: str) -> object:
        if not self._is_tokenizers(name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.tokenizer, name)

    def __setattr__(self, name: str, value: object) -> None:
        if self._is_tokenizers(name):
            setattr(self.tokenizer, name, value)
        else:
            object.__setattr__(self, name, value)

    def __len__(self) -> int:
        return len(self.tokenizer)

    def __reduce__(self) -> tuple[object, ...]:
        return _also_tokenizer, (self._kind, vars(self))

    def _is_tokenizers(self, name: str) -> bool:
        """Not just any of its attributes, since a processor probes for its own, such as `video_token`."""
        if name.startswith("_") or name in vars(self) or hasattr(type(self), name):
            return False
        return name.removesuffix("_id") in _SETTINGS or hasattr(type(vars(self).get("tokenizer")), name)


@functools.cache
def _class_for(kind: type) -> type[ProcessorMixin]:
    """It keeps the name, which `save_pretrained` writes."""
    return type(kind.__name__, (_AlsoTokenizer, kind), {"_kind": kind, "__module__": kind.__module__})


def _also_tokenizer(kind: type, attributes: dict[str, object]) -> ProcessorMixin:
    processor = object.__new__(_class_for(kind))
    vars(processor).update(attributes)
    return processor
