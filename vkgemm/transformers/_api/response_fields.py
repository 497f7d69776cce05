"""The fields of /v1/responses, and the chat completion that they amount to."""

from typing import Annotated, Literal

from pydantic import Discriminator, Field, Tag

from vkgemm.transformers._api import fields
from vkgemm.transformers._api.fields import Echoed, Part


class Text(Echoed):
    type: Literal["input_text", "output_text", "reasoning_text"]
    text: str


class Image(Part):
    type: Literal["input_image"]
    image_url: str
    detail: Literal["auto", "high"] = "auto"


Content = str | list[Annotated[Text | Image, Field(discriminator="type")]]


class Message(Echoed):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class Call(fields.Called):
    call_id: str


class CallOutput(Echoed):
    call_id: str
    output: Content


class Thought(Echoed):
    content: list[Text] = Field([])


Item = Annotated[
    Annotated[Message, Tag("message")]
    | Annotated[Call, Tag("function_call")]
    | Annotated[CallOutput, Tag("function_call_output")]
    | Annotated[Thought, Tag("reasoning")],
    Discriminator(lambda item: item.get("type", "message") if isinstance(item, dict) else None),
]


class Tool(fields.Function):
    type: Literal["function"]


class ChosenTool(fields.Named):
    type: Literal["function"]


class SchemaFormat(fields.Schema):
    type: Literal["json_schema"]


class TextOptions(Part):
    format: Annotated[fields.PlainFormat | SchemaFormat, Field(discriminator="type")] = fields.PlainFormat(type="text")
    verbosity: Literal["medium"] = "medium"


class ReasoningOptions(Part):
    effort: fields.Effort | None = None


class Responding(fields.Common, fields.Conversing):
    input: str | Annotated[list[Item], Field(min_length=1, max_length=fields.MOST_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: fields.Count | None = None
    top_logprobs: fields.Likeliest | None = None
    include: list[Literal["message.output_text.logprobs"]] = Field([])
    tools: Annotated[list[Tool], Field(max_length=fields.MOST_TOOLS)] = Field([])
    tool_choice: Literal["auto", "none", "required"] | ChosenTool = "auto"
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"

    def as_chat(self) -> fields.Chat:
        shared = {*fields.Common.model_fields, *fields.Conversing.model_fields, "top_logprobs"}
        choice, format = self.tool_choice, self.text.format
        return fields.Chat(
            **{name: getattr(self, name) for name in shared},
            messages=self._messages(),
            max_tokens=self.max_output_tokens,
            logprobs=bool(self.include) or self.top_logprobs is not None,
            tools=[fields.Tool(type="function", function=each) for each in self.tools],
            tool_choice=choice if isinstance(choice, str) else fields.ChosenTool(type="function", function=choice),
            response_format=fields.SchemaFormat(type="json_schema", json_schema=format)
            if isinstance(format, SchemaFormat)
            else format,
            reasoning_effort=self.reasoning.effort,
        )

    def _messages(self) -> list[fields.Message | fields.Said]:
        """The items of one answer become one message."""
        messages: list[fields.Message | fields.Said] = []
        if self.instructions:
            messages.append(fields.Message(role="system", content=self.instructions))
        for item in [Message(role="user", content=self.input)] if isinstance(self.input, str) else self.input:
            if isinstance(item, CallOutput):
                messages.append(fields.Message(role="tool", content=_parts(item.output), tool_call_id=item.call_id))
            elif isinstance(item, Message) and item.role != "assistant":
                messages.append(fields.Message(role=item.role, content=_parts(item.content)))
            else:
                if not (messages and isinstance(said := messages[-1], fields.Said)):
                    messages.append(said := fields.Said(role="assistant"))
                if isinstance(item, Call):
                    said.tool_calls.append(fields.ToolCall(id=item.call_id, function=item))
                elif isinstance(item, Thought):
                    said.reasoning_content += _text(item.content)
                else:
                    said.content = f"{said.content}{_text(item.content)}"
        return messages


def _text(content: Content | list[Text]) -> str:
    return content if isinstance(content, str) else "".join(each.text for each in content if isinstance(each, Text))


def _parts(content: Content) -> str | list[fields.Text | fields.Image]:
    if isinstance(content, str):
        return content
    return [
        fields.Text(type="text", text=each.text)
        if isinstance(each, Text)
        else fields.Image(type="image_url", image_url=fields.ImageUrl(url=each.image_url))
        for each in content
    ]
