"""Turns a checked request into the engine's, or refuses it. One thread does this, beside the server's own."""

import base64
import binascii
import functools
import inspect
import json
import re
import secrets
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import NamedTuple, cast

import jinja2
from transformers import BatchFeature, GenerationConfig, PreTrainedTokenizerBase, ProcessorMixin

from vkgemm.transformers._api import fields
from vkgemm.transformers._api.errors import ApiError
from vkgemm.transformers._api.grammars import Vocabulary, Wanted, grammar_for
from vkgemm.transformers._api.plain_text import PlainText
from vkgemm.transformers._generation.prefixes import common_length
from vkgemm.transformers._generation.reasoning import Reasoning
from vkgemm.transformers._generation.stopping import end_tokens
from vkgemm.transformers._generation.tool_calls import Tools, syntax_in
from vkgemm.transformers._serving.requests import Request
from vkgemm.transformers._serving.sampling import NEUTRAL, options_in

CHARACTERS_A_TOKEN, FEWEST_CHARACTERS, MOST_CHARACTERS = 12, 1 << 16, 1 << 23  # bound a prompt before it is tokenized
MOST_SCHEMA_BYTES, MOST_IMAGES, COMPLETION_TOKENS = 1 << 20, 32, 1024
_NOT_VARIABLES = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "messages"}

Message = dict[str, object]


class Model(NamedTuple):
    """What the server's own process knows of it."""

    name: str
    tokenizer: PreTrainedTokenizerBase
    processor: ProcessorMixin | None  # if it sees
    generation: GenerationConfig
    words: int
    context: int
    place: int = 0  # among the engine's models


class Ask(NamedTuple):
    """One answer, and how to read it."""

    request: Request
    stops: list[str]
    reasoning: Reasoning | None = None  # None for a completion, which is plain text
    tools: Tools = MappingProxyType({})
    is_parallel: bool = True


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    """A template or a library may refuse what a client sent."""
    try:
        yield
    except (ValueError, TypeError, LookupError, RecursionError, jinja2.TemplateError) as error:
        raise ApiError(str(error)[:500], param) from None


class Prompts:
    def __init__(self, model: Model, read_image: Callable[[str, bytes], object]) -> None:
        self.model, self._read_image = model, read_image
        self._ends = end_tokens(model.generation, model.tokenizer)
        self.vocabulary = Vocabulary(model.tokenizer, self._ends)
        self._template = str(model.tokenizer.chat_template or "")
        self._plain = PlainText(model.tokenizer)
        self._syntax = syntax_in(self._template)
        self._reasoning_for = functools.cache(functools.partial(Reasoning, model.tokenizer))

    def completion(self, asked: fields.Completion) -> list[Ask]:
        given = asked.prompt
        prompts = cast(
            list[str | list[int]],
            [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given,
        )
        if len(prompts) * asked.n > fields.MOST_ANSWERS:
            raise ApiError(f"a request may ask for at most {fields.MOST_ANSWERS} answers in all", "prompt")
        if asked.echo and asked.logprobs is not None:
            raise ApiError("this server gives no log-probabilities of a prompt", "echo")
        self._check_length("".join(each for each in prompts if isinstance(each, str)), "prompt", len(prompts))
        asks = []
        for prompt in prompts:
            tokens = self._encode(prompt) if isinstance(prompt, str) else prompt
            request = self._request(asked, tokens, "prompt", asked.max_tokens, COMPLETION_TOKENS)
            asks += _each_of(asked, Ask(request._replace(logprobs=asked.logprobs), _stops_of(asked)))
        return asks

    def chat(self, asked: fields.Chat, param: str = "messages") -> list[Ask]:
        if not self._template:
            raise ApiError("this model has no chat template; use /v1/completions", param)
        if asked.top_logprobs is not None and not asked.logprobs:
            raise ApiError("it needs logprobs to be true", "top_logprobs")
        tools = self._callable_tools(asked)
        is_wanted, variables = self._variables(asked)
        with _blaming("reasoning_effort"):
            reasoning = self._reasoning_for(is_wanted, self._syntax if tools else None)
        variables |= reasoning.variables
        if tools:  # with none to call, the model had better not hear of any
            variables["tools"] = [each.model_dump(exclude={"function": {"strict"}}) for each in asked.tools]
        parts = [part for each in asked.messages for part in _parts_of(each)]
        images = sum(isinstance(each, fields.Image) for each in parts)
        if images and not (self.model.processor and images <= MOST_IMAGES):
            raise ApiError(
                f"at most {MOST_IMAGES} images" if self.model.processor else "this model cannot see images", param
            )
        self._check_length("".join(each.text for each in parts if isinstance(each, fields.Text)), param)
        with _blaming(param):
            messages = [self._message(each, bool(images)) for each in asked.messages]
            tokens, turn_end, image_inputs = self._rendered(messages, variables, bool(images), param)
        tokens += reasoning.opening_after(tokens)
        request = self._request(
            asked, tokens, param, asked.max_completion_tokens or asked.max_tokens, self.model.context
        )
        request = request._replace(
            grammar=self._grammar(asked, tools, reasoning, tokens),
            logprobs=(asked.top_logprobs or 0) if asked.logprobs else None,
            turn_end=turn_end,
            image_inputs=image_inputs,
        )
        return _each_of(asked, Ask(request, _stops_of(asked), reasoning, tools, asked.parallel_tool_calls))

    def _callable_tools(self, asked: fields.Chat) -> Tools:
        tools, choice = {each.function.name: each.function.parameters for each in asked.tools}, asked.tool_choice
        if len(tools) < len(asked.tools):
            raise ApiError("two have the same name", "tools")
        if isinstance(choice, fields.ChosenTool):
            if (name := choice.function.name) not in tools:
                raise ApiError(f"{name} is not among the tools", "tool_choice")
            tools = {name: tools[name]}
        if choice == "required" and not tools:
            raise ApiError("it needs tools", "tool_choice")
        if tools and choice != "none" and not (self._syntax and re.search(r"\btools\b", self._template)):
            raise ApiError("this model's chat template takes no tools, or has calls that vkgemm cannot read", "tools")
        return {} if choice == "none" else tools

    def _variables(self, asked: fields.Chat) -> tuple[bool | None, dict[str, object]]:
        """Whether the model must reason, and the template's variables."""
        variables: dict[str, object] = dict(asked.chat_template_kwargs)
        for name in variables:
            if name in _NOT_VARIABLES or not name.isidentifier() or not re.search(rf"\b{name}\b", self._template):
                raise ApiError(f"this model's chat template has no variable {name[:100]!r}", "chat_template_kwargs")
        if (effort := asked.reasoning_effort) in (None, "none"):
            return None if effort is None else False, variables
        if "reasoning_effort" in self._template and effort in ("low", "medium", "high"):
            return True, variables | {"reasoning_effort": effort}
        if effort != "medium":
            raise ApiError(
                f'this model has no level "{effort}"; "medium" turns reasoning on, and "none" off', "reasoning_effort"
            )
        return True, variables

    def _message(self, given: fields.Message | fields.Said, as_parts: bool) -> Message:
        parts = _parts_of(given)
        if given.role in ("user", "tool"):  # a processor encodes the whole text by itself, so its seams must stay in
            seam = "\u200b" if as_parts else self._plain.seam
            parts = [self._with_seams(each, seam) if isinstance(each, fields.Text) else each for each in parts]
        message: Message = given.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
        message["role"] = "system" if given.role == "developer" else given.role
        if as_parts:
            message["content"] = [
                self._image(each) if isinstance(each, fields.Image) else each.model_dump() for each in parts
            ]
        else:
            message["content"] = "\n".join(each.text for each in parts if isinstance(each, fields.Text))
        if isinstance(given, fields.Said) and given.reasoning_content:
            message["reasoning_content"] = given.reasoning_content
            message |= {} if given.content else {"thinking": given.reasoning_content}  # gpt-oss's name for it
        if isinstance(given, fields.Said) and given.tool_calls:
            message["tool_calls"] = list(map(_call_in, given.tool_calls))
        return message

    def _with_seams(self, part: fields.Text, seam: str) -> fields.Text:
        return fields.Text(type="text", text=self._plain.with_seams(part.text, seam))

    def _image(self, part: fields.Image) -> Message:
        header, _, data = part.image_url.url.partition(",")
        if not (header.startswith("data:") and header.endswith(";base64")):
            raise ValueError("an image must be a base64 data URL, since this server fetches nothing")
        try:
            return {"type": "image", "image": self._read_image("in the request", base64.b64decode(data))}
        except binascii.Error as error:
            raise ValueError(f"an image's data is not base64: {error}") from None

    def _rendered(
        self, messages: list[Message], variables: Mapping[str, object], has_images: bool, param: str
    ) -> tuple[list[int], int | None, dict[str, object]]:
        """The prompt's tokens, how many of them the next turn will keep, and what the model needs for its images."""
        render = cast(Callable[..., str], self.model.tokenizer.apply_chat_template)
        text = render(messages, add_generation_prompt=True, tokenize=False, **variables)
        self._check_length(text, param)
        if has_images and self.model.processor:
            encode = cast(Callable[..., BatchFeature], self.model.processor.apply_chat_template)
            how = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
            inputs = dict(encode(messages, **how, **variables))
            inputs.pop("attention_mask", None)
            return inputs.pop("input_ids")[0].tolist(), None, inputs
        closed = render(messages, add_generation_prompt=False, tokenize=False, **variables)
        opening = text[common_length(text, closed) :]
        tokens = self._plain.encode(text)
        return tokens, len(tokens) - common_length(tokens[::-1], self._plain.encode(opening)[::-1]) - 1, {}

    def _check_length(self, text: str, param: str, prompts: int = 1) -> None:
        most = min(max(CHARACTERS_A_TOKEN * self.model.context * prompts, FEWEST_CHARACTERS), MOST_CHARACTERS)
        if len(text) > most:
            cause = f"the prompt has {len(text):,} characters, too many for {self.model.context:,} tokens"
            raise ApiError(cause, param, code="context_length_exceeded")

    def _encode(self, prompt: str) -> list[int]:
        self._check_length(prompt, "prompt")
        return list(self.model.tokenizer.encode(prompt, verbose=False))

    def _request(self, asked: fields.Choices, tokens: list[int], param: str, most: int | None, usual: int) -> Request:
        model, generation = self.model, self.model.generation
        if not 0 < len(tokens) < model.context:
            cause = f"the prompt has {len(tokens):,} tokens, and this server takes from 1 to {model.context - 1:,}"
            raise ApiError(cause, param, code="context_length_exceeded" if tokens else None)
        bias = {int(token): amount for token, amount in asked.logit_bias.items()}
        for name, ids in ((param, tokens), ("logit_bias", bias)):
            if max(ids, default=0) >= model.words:
                raise ApiError(f"a token must be from 0 to {model.words - 1}", name)
        own = fields.parsed(fields.GenerationConfig, asked.generation_config or "{}", "generation_config")
        options: dict[str, float] = {}
        for settings in (generation, own, asked):  # OpenAI's default is to sample
            options |= options_in(settings) | (
                {"temperature": 0.0} if getattr(settings, "do_sample", None) is False else {}
            )
        options |= {"top_k": max(options.get("top_k", NEUTRAL["top_k"]), 0)}
        most = min(most or own.max_new_tokens or generation.max_new_tokens or usual, model.context - len(tokens))
        bias |= dict.fromkeys(generation.suppress_tokens or (), -float("inf"))
        return Request("", tokens, most, frozenset(self._ends), options, bias, model=model.place)

    def _grammar(self, asked: fields.Chat, tools: Tools, reasoning: Reasoning, tokens: list[int]) -> str | None:
        format, schema = asked.response_format, None
        if isinstance(format, fields.SchemaFormat):
            schema = format.json_schema.schema_
        elif format.type == "json_object":
            schema = {"type": "object"}
        may_answer = asked.tool_choice in ("auto", "none")
        if schema is None and may_answer and not (tools and any(each.function.strict for each in asked.tools)):
            return None
        is_parallel = asked.parallel_tool_calls and not isinstance(asked.tool_choice, fields.ChosenTool)
        wanted = Wanted(schema, may_answer, tools, is_parallel)
        with _blaming("response_format" if schema is not None and not tools else "tools"):
            if len(json.dumps([schema, tools])) > MOST_SCHEMA_BYTES:
                raise ValueError(f"a request's schemas may have at most {MOST_SCHEMA_BYTES:,} bytes")
            if not self._ends:
                raise ValueError("this model has no token that ends an answer")
            return grammar_for(self.vocabulary, wanted, reasoning.ahead_of(tokens), reasoning.syntax)


def _parts_of(given: fields.Message | fields.Said) -> Sequence[fields.Text | fields.Image]:
    return [fields.Text(type="text", text=given.content)] if isinstance(given.content, str) else given.content


def _call_in(call: fields.ToolCall) -> Message:
    """Templates take the arguments as an object."""
    arguments = json.loads(call.function.arguments or "{}")
    if not isinstance(arguments, dict):
        raise ValueError(f"the arguments of the call {call.id[:100]!r} must be a JSON object")
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def _stops_of(asked: fields.Choices) -> list[str]:
    return [asked.stop] if isinstance(asked.stop, str) else asked.stop


def _each_of(asked: fields.Choices, ask: Ask) -> list[Ask]:
    """A request's several answers differ in their seeds."""
    seed, request = secrets.randbits(63) if asked.seed is None else asked.seed % 2**64, ask.request
    seeds = (seed ^ zlib.crc32(bytes(place)) for place in range(asked.n))
    return [
        ask._replace(request=request._replace(id=secrets.token_hex(8), options={**request.options, "seed": each}))
        for each in seeds
    ]
