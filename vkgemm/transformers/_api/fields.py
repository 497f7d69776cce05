"""The fields of each request. One that is not here is refused by name, and so is a value that would be ignored."""

from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError, model_validator

from vkgemm.transformers._api.errors import ApiError
from vkgemm.transformers._serving.sampling import MOST_LOGPROBS

MOST_ANSWERS, MOST_STOPS, LONGEST_STOP, MOST_TOOLS, MOST_BIASES, MOST_MESSAGES = 128, 64, 1024, 512, 4096, 16384

Count = Annotated[int, Field(ge=1, lt=2**31)]
Token = Annotated[int, Field(ge=0, lt=2**31)]
Chance = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Temperature = Annotated[float, Field(ge=0, le=100)]
Repetition = Annotated[float, Field(ge=0.01, le=100)]
Likeliest = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]
Stop = Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]
Name = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.-]{1,128}$")]
Json = dict[str, JsonValue]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh"]


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        """To OpenAI, null is the same as leaving a field out."""
        return {name: each for name, each in given.items() if each is not None} if isinstance(given, dict) else given


class Echoed(Part):
    """A part of an earlier answer, which clients send back with notes of their own."""

    model_config = ConfigDict(extra="ignore")


class Sampling(Part):
    temperature: Temperature | None = None
    top_p: Chance | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None  # other servers' clients write -1 for all
    min_p: Chance | None = None
    repetition_penalty: Repetition | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None


class GenerationConfig(Sampling):
    """transformers' own field, which comes as a string of JSON."""

    do_sample: bool | None = None
    max_new_tokens: Count | None = None
    transformers_version: str | None = None


class StreamOptions(Part):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Common(Sampling):
    model: str
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    generation_config: str | None = None
    user: str | None = None  # it names the client, and changes no answer


class Choices(Common):
    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MOST_ANSWERS)] = 1
    stop: Stop | Annotated[list[Stop], Field(max_length=MOST_STOPS)] = []
    logit_bias: Annotated[
        dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]],
        Field(max_length=MOST_BIASES),
    ] = {}


class Completion(Choices):
    prompt: str | list[Token] | list[str] | list[list[Token]]
    logprobs: Likeliest | None = None
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""


class Conversing(Part):
    """What chat completions and responses share."""

    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, bool | int | Annotated[str, Field(max_length=256)]] = {}
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    # These name the client or its prefix, and change no answer. Every prefix is cached.
    metadata: dict[str, str] = {}
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None


class Text(Part):
    type: Literal["text"]
    text: str


class ImageUrl(Part):
    url: str
    detail: Literal["auto", "high"] = "auto"


class Image(Part):
    type: Literal["image_url"]
    image_url: ImageUrl


class Called(Echoed):
    name: Name
    arguments: str


class ToolCall(Echoed):
    id: str
    type: Literal["function"] = "function"
    function: Called


class Message(Part):
    role: Literal["system", "developer", "user", "tool"]
    content: str | list[Annotated[Text | Image, Field(discriminator="type")]]
    name: str | None = None
    tool_call_id: str | None = None


class Said(Echoed):
    role: Literal["assistant"]
    content: str | list[Text] = ""
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = []
    name: str | None = None
    audio: None = None
    function_call: None = None


class Function(Part):
    name: Name
    description: str = ""
    parameters: Json = {"type": "object", "properties": {}}
    strict: bool = False


class Tool(Part):
    type: Literal["function"]
    function: Function


class Named(Part):
    name: Name


class ChosenTool(Part):
    type: Literal["function"]
    function: Named


class Schema(Part):
    name: str
    description: str = ""
    schema_: Json = Field({}, alias="schema")
    strict: bool = False  # every schema is kept strictly


class PlainFormat(Part):
    type: Literal["text", "json_object"]


class SchemaFormat(Part):
    type: Literal["json_schema"]
    json_schema: Schema


class Chat(Choices, Conversing):
    messages: Annotated[
        list[Annotated[Message | Said, Field(discriminator="role")]], Field(min_length=1, max_length=MOST_MESSAGES)
    ]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Likeliest | None = None
    tools: Annotated[list[Tool], Field(max_length=MOST_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | ChosenTool = "auto"
    response_format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] = PlainFormat(type="text")
    reasoning_effort: Effort | None = None
    modalities: list[Literal["text"]] = ["text"]
    verbosity: Literal["medium"] = "medium"


Kind = TypeVar("Kind", bound=Part)


def parsed(kind: type[Kind], body: bytes | str, within: str = "") -> Kind:
    try:
        return kind.model_validate_json(body)
    except ValidationError as invalid:
        error = max(invalid.errors(include_input=False), key=lambda each: len(each["loc"]))
        place = ".".join(map(str, filter(lambda each: each != "", (within, *error["loc"]))))[:200]
        cause = "this server does not support it" if error["type"] == "extra_forbidden" else error["msg"][:500]
        field, _, rest = place.partition(".")
        raise ApiError(f"{cause} (at {place})" if rest else cause, field or None) from None
