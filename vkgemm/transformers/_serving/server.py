"""transformers' own server, on a model from `load`. The model runs in a second process, which the server starts."""

import functools
import logging
from typing import Any

import torch
import transformers
from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager, utils
from transformers.generation.continuous_batching.requests import RequestStatus

from vkgemm.transformers._generation.runner import Stepper
from vkgemm.transformers._generation.sampling import NEUTRAL, options_in
from vkgemm.transformers._loading.load import configs_of, load
from vkgemm.transformers._loading.tokenizers import end_tokens, tokenizer_of
from vkgemm.transformers._serving.batching import BatchManager
from vkgemm.transformers._serving.errors import reshape_errors
from vkgemm.transformers._state.slots import Unrecordable

_LOOK_BACK = 8  # tokens beyond a stop string's length, which may itself take several for a character
_one_tokenizer_of = functools.cache(tokenizer_of)  # not on the loader, which is pickled for the model's process


class _Loader(model_manager.ModelLoader):  # type: ignore[misc]
    """It has one model, whatever name it is asked for."""

    def __init__(self, source: str, options: dict[str, Any]) -> None:
        super().__init__()
        self._source, self._options = source, options

    def load_config(self, _: str) -> tuple[Any, Any]:
        config, generation = configs_of(self._source)
        if config.is_encoder_decoder:
            raise ValueError("transformers' server takes no encoder-decoder model")
        # Otherwise a request's temperature would be ignored. OpenAI's default is to sample.
        vars(generation).update({"temperature": 0.0} if generation.do_sample is False else {}, do_sample=True)
        generation.eos_token_id = end_tokens(generation, self.load_processor(_)) or None
        return config, generation

    def load_processor(self, _: str) -> Any:
        return _one_tokenizer_of(self._source if (name := self._options["tokenizer"]) is None else name)

    def load_model_and_processor(self, *_: Any, **__: Any) -> tuple[Any, Any]:
        model_manager.CBGenerateRunner = _runner_for  # this is the model's process, and the server offers no hook
        return load(self._source, **self._options)


class _Engine(model_manager.EngineClient):  # type: ignore[misc]
    async def _send_request(self, method: str, args: Any, streamer: Any = None) -> Any:
        """In place, so that an answer that fills the context is reported as cut short."""
        if method == "generate" and (context := self.generation_state.context_length(self.model_config)):
            inputs, settings = args
            if not isinstance(most := settings["max_new_tokens"], int) or most < 1:
                raise ValueError(f"max_tokens must be a positive integer, not {most!r}")
            settings["max_new_tokens"] = min(most, context - utils.prompt_length(inputs))
        try:
            return await super()._send_request(method, args, streamer)
        except RuntimeError as error:
            if type(error) is RuntimeError:  # the server would keep the cause to itself, and clients would retry
                raise ValueError(str(error)) from None
            raise


class _Batches(utils.CBGenerateRunner):  # type: ignore[misc]
    """The original drops a request's seed, penalties and stop strings."""

    manager: BatchManager

    def __init__(self, *args: Any) -> None:
        self._stops: dict[int, tuple[list[str], bool]] = {}  # and whether the client takes a stream
        super().__init__(*args)

    def generate(self, request_id: int, inputs: Any, settings: dict[str, Any], stream: bool) -> None:
        stops, seed = settings.pop("stop_strings", None) or [], settings.pop("seed", None)
        stops = [stops] if isinstance(stops, str) else stops
        if not isinstance(stops, list) or not all(isinstance(each, str) and each for each in stops):
            raise ValueError("stop must be a string, or a list of strings, that are not empty")
        ends = settings["eos_token_id"]
        if not all(isinstance(each, int | None) for each in (ends if isinstance(ends, list) else [ends])):
            raise ValueError("eos_token_id must be an integer, or a list of them")
        known = (*NEUTRAL, "do_sample", "max_new_tokens", "eos_token_id")
        options = {name: each for name, each in settings.items() if name not in known and each is not None}
        options |= options_in(settings) | ({} if seed is None else {"seed": seed})
        options.setdefault("temperature", 1.0)
        try:
            self.manager.check_request(inputs["input_ids"], settings["max_new_tokens"], **options)
        except TypeError as error:
            raise ValueError(str(error)) from None
        self._stops = {each: kept for each, kept in self._stops.items() if each in self.active_requests}
        self._stops |= {request_id: (stops, stream)} if stops else {}
        options |= {"max_new_tokens": settings["max_new_tokens"], "eos_token_id": ends}
        super().generate(request_id, inputs, {"options": options}, stream or bool(stops))  # to see each token

    def _build_continuous_batching_kwargs(self, settings: dict[str, Any]) -> Any:
        return settings["options"]

    def _collect_output(self, output: Any, *lists: Any) -> None:
        request_id = int(output.request_id)
        if (entry := self.active_requests.get(request_id)) and (stopping := self._stops.get(request_id)):
            stops, entry[0] = stopping
            tokens, reach = output.generated_tokens, max(len(each.encode()) for each in stops) + _LOOK_BACK
            if any(each in self.processor.decode(tokens[-reach:]) for each in stops):
                self.manager.cancel_request(output.request_id)
                output.status = RequestStatus.FINISHED
        super()._collect_output(output, *lists)


class _OneAtATime(utils.GenerateRunner):  # type: ignore[misc]
    def generate(self, request_id: int, inputs: Any, settings: dict[str, Any], stream: bool) -> None:
        """The server expected batches, and so sent lists."""
        settings["do_sample"] = settings["do_sample"] and settings["temperature"] != 0
        super().generate(request_id, {"input_ids": torch.tensor([inputs["input_ids"]])}, settings, stream)


def _runner_for(model: Any, tokenizer: Any, send_results: Any, *batching: Any) -> Any:
    try:
        if not isinstance(model.base_model.forward, Stepper):
            raise Unrecordable("it has an attention of its own")
        return _Batches(model, tokenizer, send_results, *batching)
    except Unrecordable as error:
        logging.getLogger("vkgemm").warning("This model takes one request at a time, since %s", error)
        return _OneAtATime(model, tokenizer, send_results)


class Server(Serve):  # type: ignore[misc]
    """Making one serves until the process is stopped."""

    def __init__(self, source: str, loading: dict[str, Any], batching: dict[str, Any], **options: Any) -> None:
        self._loader, self._batching = _Loader(source, loading), transformers.ContinuousBatchingConfig(**batching)
        super().__init__(source, continuous_batching=True, **options)

    def run(self) -> None:
        self.loader, self.generation_state.cb_config = self._loader, self._batching
        model_manager.EngineClient = _Engine
        reshape_errors()
        super().run()
