"""transformers' own server, on a model from `load`. The model runs in a second process, which the server starts."""

import functools
import logging
from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from transformers import (
    ContinuousBatchingConfig,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

import vkgemm as vg
from vkgemm.torch._device.errors import require
from vkgemm.transformers._compat.server import (
    BatchRunner,
    GenerateRunner,
    ModelLoader,
    Serve,
    Settings,
    patch_front_end,
    serve_runners,
)
from vkgemm.transformers._generation.sampling import NEUTRAL, options_in
from vkgemm.transformers._generation.stopping import end_tokens
from vkgemm.transformers._loading.load import configs_of, load
from vkgemm.transformers._loading.processors import tokenizer_in
from vkgemm.transformers._loading.tokenizers import tokenizer_of
from vkgemm.transformers._serving.batching import BatchManager, is_loaded

_LOOK_BACK = 8  # tokens beyond a stop string's length, which may itself take several for a character
_one_tokenizer_of = functools.cache(tokenizer_of)  # not on the loader, which is pickled for the model's process


class Loading(NamedTuple):
    """The arguments of `load`."""

    name_or_path: str
    format: str | None
    tokenizer: str | None
    kv_format: str
    activations: str | None
    max_memory: str | None
    device_map: str | None


class Batching(NamedTuple):
    """Fields of a `ContinuousBatchingConfig`."""

    page_size: int
    num_blocks: int | None
    max_batch_tokens: int | None
    max_requests_per_batch: int | None


class _Loader(ModelLoader):
    """It has one model, whatever name it is asked for."""

    def __init__(self, loading: Loading) -> None:
        super().__init__()
        self._loading = loading

    def load_config(self, model_id: str) -> tuple[PreTrainedConfig, GenerationConfig]:
        config, generation = configs_of(self._loading.name_or_path)
        if config.is_encoder_decoder:
            raise ValueError("transformers' server takes no encoder-decoder model")
        # Otherwise a request's temperature would be ignored. OpenAI's default is to sample.
        vars(generation).update({"temperature": 0.0} if generation.do_sample is False else {}, do_sample=True)
        generation.eos_token_id = end_tokens(generation, self.load_processor(model_id)) or None
        return config, generation

    def load_processor(self, model_id: str) -> PreTrainedTokenizerBase:  # type: ignore[override]
        return _one_tokenizer_of(self._loading.name_or_path if (name := self._loading.tokenizer) is None else name)

    def load_model_and_processor(  # type: ignore[override]
        self, *_: object, **__: object
    ) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
        serve_runners(_runner_for)  # this is the model's process
        model, codec = load(**self._loading._asdict(), draft=None)
        return model, tokenizer_in(codec)


class _Stops(NamedTuple):
    strings: list[str]
    client_streams: bool


class _Batches(BatchRunner):
    """transformers' own drops a request's seed, penalties and stop strings."""

    manager: BatchManager

    def __init__(self, *args: object) -> None:
        self._stops: dict[int, _Stops] = {}  # first, since the constructor starts a thread that reads it
        cast(Callable[..., None], super().__init__)(*args)

    def generate(self, request_id: int, inputs: dict[str, list[int]], settings: Settings, stream: bool) -> None:
        stops, seed = settings.pop("stop_strings", None) or [], settings.pop("seed", None)
        stops = [stops] if isinstance(stops, str) else stops
        if not isinstance(stops, list) or not all(isinstance(each, str) and each for each in stops):
            raise ValueError("stop must be a string, or a list of strings, that are not empty")
        ends = settings["eos_token_id"]
        if not all(isinstance(each, int | None) for each in (ends if isinstance(ends, list) else [ends])):
            raise ValueError("eos_token_id must be an integer, or a list of them")
        known = (*NEUTRAL, "do_sample", "max_new_tokens", "eos_token_id")
        options: Settings = {name: each for name, each in settings.items() if name not in known and each is not None}
        options |= options_in(settings) | ({} if seed is None else {"seed": seed})
        options.setdefault("temperature", 1.0)
        try:
            self.manager.check_request(inputs["input_ids"], settings["max_new_tokens"], **options)
        except TypeError as error:  # a value of the wrong type is the client's mistake too, and gets status 400
            raise ValueError(str(error)) from None
        self._stops = {each: kept for each, kept in self._stops.items() if each in self.active_requests}
        self._stops |= {request_id: _Stops(stops, stream)} if stops else {}
        options |= {"max_new_tokens": settings["max_new_tokens"], "eos_token_id": ends}
        self.enqueue(request_id, inputs, options, stream or bool(stops))  # to see each token

    def client_streams(self, request_id: int) -> bool | None:
        return stops.client_streams if (stops := self._stops.get(request_id)) else None

    def must_stop(self, request_id: int, tokens: list[int]) -> bool:
        stops = self._stops[request_id].strings
        reach = max(len(each.encode()) for each in stops) + _LOOK_BACK
        return any(each in self.processor.decode(tokens[-reach:]) for each in stops)


class _OneAtATime(GenerateRunner):
    def generate(self, request_id: int, inputs: dict[str, list[int]], settings: Settings, stream: bool) -> None:
        """The server expected batches, and so sent lists."""
        settings["do_sample"] = settings["do_sample"] and settings["temperature"] != 0
        super().generate(request_id, {"input_ids": torch.tensor([inputs["input_ids"]])}, settings, stream)


def _runner_for(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, send_results: Callable[..., None], *batching: object
) -> _Batches | _OneAtATime:
    try:
        require(len({each.device for each in model.parameters()}) == 1, "it is on several GPUs")
        require(is_loaded(model), "it has an attention of its own")
        return _Batches(model, tokenizer, send_results, *batching)
    except vg.UnsupportedError as error:
        logging.getLogger("vkgemm").warning("This model takes one request at a time, since %s", error)
        return _OneAtATime(model, tokenizer, send_results)


class Server(Serve):
    """Making one serves until the process is stopped."""

    def __init__(self, loading: Loading, batching: Batching, host: str, port: int, context: int | None) -> None:
        self._loader, self._batching = _Loader(loading), ContinuousBatchingConfig(**batching._asdict())
        super().__init__(loading.name_or_path, continuous_batching=True, host=host, port=port, max_model_len=context)

    def run(self, *args: object, **kwargs: object) -> None:
        self.loader, self.generation_state.cb_config = self._loader, self._batching
        patch_front_end()
        cast(Callable[..., None], super().run)(*args, **kwargs)
