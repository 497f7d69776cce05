"""How each family of models writes its calls of tools, and how to read them back."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple, cast

Schema = Mapping[str, object]
Tools = Mapping[str, Schema]  # each one's parameters, by its name

_NOTES = {"type", "description", "title", "default", "examples", "enum"}
_DECODER = json.JSONDecoder(strict=False)  # models write line breaks in strings


class Syntax(NamedTuple):
    signs: tuple[str, ...]  # a chat template that has them all uses this syntax
    opener: str
    call: str  # with NAME and ARGUMENTS in their places
    closer: str
    head: str = ""  # a pattern for a call up to its arguments, with the name as a group. Without one, a call is JSON
    between: str | None = ""  # two calls, or None if the model makes only one
    argument: str = ""  # with KEY and VALUE in their places, unless the arguments are JSON
    comma: str = ""  # between two arguments
    quote: str = ""  # round a string
    lead_in: str = ""  # between reasoning and the opener
    opening: str = ""  # a pattern, where the opener varies

    @property
    def marks(self) -> str:
        return self.lead_in + self.opener + self.call + self.closer + self.argument + self.quote + "[CALL_ID]"


_NAME = r"([\w.-]+)"
_CALL, _SEPARATOR, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"  # noqa: RUF001
_CALLS, _CALLS_END = _CALL.replace("call", "calls"), _END.replace("call", "calls")
SYNTAXES = {
    "Qwen3.5": Syntax(
        ("<tool_call>", "<function=", "<parameter="),
        "<tool_call>",
        "\n<function=NAME>\nARGUMENTS</function>\n",
        "</tool_call>",
        head=rf"<function={_NAME}>",
        between="</tool_call>\n<tool_call>",
        argument="<parameter=KEY>\nVALUE\n</parameter>\n",
    ),
    "GLM": Syntax(
        ("<tool_call>", "<arg_key>"),
        "<tool_call>",
        "NAMEARGUMENTS",
        "</tool_call>",
        head=rf"\A\s*{_NAME}",
        between="</tool_call><tool_call>",
        argument="<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>",
    ),
    "Qwen": Syntax(
        ("<tool_call>", '"arguments'),
        "<tool_call>",
        '\n{"name": "NAME", "arguments": ARGUMENTS}\n',
        "</tool_call>",
        between="</tool_call>\n<tool_call>",
    ),
    "Gemma 4": Syntax(
        ("<|tool_call>call:",),
        "<|tool_call>",
        "call:NAME{ARGUMENTS}",
        "<tool_call|>",
        head=rf"\A\s*call:{_NAME}",
        between="<tool_call|><|tool_call>",
        argument="KEY:VALUE",
        comma=",",
        quote='<|"|>',
    ),
    "gpt-oss": Syntax(
        ("<|channel|>commentary", "functions."),
        "<|channel|>",
        "commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
        "",
        head=rf"(?s)\A{_NAME}.*?<\|message\|>",
        between=None,
        lead_in="<|start|>assistant",
        opening=r"(?:<\|channel\|>\w+|(?<=\A|<\|start\|>assistant)) to=functions\.",
    ),
    "Mistral": Syntax(
        ("[TOOL_CALLS]", "[ARGS]"),
        "[TOOL_CALLS]",
        "NAME[ARGS]ARGUMENTS",
        "",
        head=rf"{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]",
        between="[TOOL_CALLS]",
    ),
    "Mistral Nemo": Syntax(
        ("[TOOL_CALLS]",), "[TOOL_CALLS]", '[{"name": "NAME", "arguments": ARGUMENTS}]', "", between="[TOOL_CALLS]"
    ),
    "DeepSeek R1": Syntax(
        (_SEPARATOR, "```json"),
        _CALLS,
        f"{_CALL}function{_SEPARATOR}NAME\n```json\nARGUMENTS\n```{_END}",
        _CALLS_END,
        head=rf"{_SEPARATOR}{_NAME}\s*```json",
        between="\n",
    ),
    "DeepSeek V3.1": Syntax(
        (_SEPARATOR,), _CALLS, f"{_CALL}NAME{_SEPARATOR}ARGUMENTS{_END}", _CALLS_END, head=rf"{_NAME}\s*{_SEPARATOR}"
    ),
    "Llama 3": Syntax(
        ('{"name": function name, "parameters"',),
        "",
        '{"name": "NAME", "parameters": ARGUMENTS}',
        "",
        between=None,
        opening=r'\A\s*(?=\{\s*"(?:name|type)"\s*:)',
    ),
}


class Call(NamedTuple):
    name: str
    arguments: str  # JSON


def syntax_in(template: str) -> Syntax | None:
    template = template.replace('\\"', '"')
    return next((each for each in SYNTAXES.values() if all(sign in template for sign in each.signs)), None)


def read_calls(syntax: Syntax, text: str, tools: Tools) -> list[Call]:
    """Those in what stood between the opener and the closer. Any that is cut short or malformed is left out."""
    calls: list[Call] = []
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        for name, arguments in _named(syntax, text, tools) if syntax.head else _objects(text):
            if isinstance(name, str) and isinstance(arguments, dict):
                calls.append(Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False)))
    return calls


def _objects(text: str) -> Iterator[tuple[object, object]]:
    end = 0
    while (start := text.find("{", end)) >= 0:
        call, end = _DECODER.raw_decode(text, start)
        yield call["name"], call.get("arguments", call.get("parameters"))


def _named(syntax: Syntax, text: str, tools: Tools) -> Iterator[tuple[object, object]]:
    head, end = re.compile(syntax.head), 0
    while found := head.search(text, end):
        name, rest = found[1], text[found.end() :].lstrip()
        if syntax.quote:
            yield name, _DECODER.raw_decode(_as_json(rest, syntax.quote))[0]
            return
        if syntax.argument:
            yield name, _keyed(syntax.argument, rest, properties_of(tools.get(name, {})))
            return
        arguments, length = _DECODER.raw_decode(rest)
        end = len(text) - len(rest) + length
        yield name, arguments


def _as_json(text: str, quote: str) -> str:
    """From JSON with bare keys, and another mark round its strings."""

    def quoted(found: re.Match[str]) -> str:
        return found[0] if found.lastindex is None else json.dumps(found[found.lastindex])

    mark = re.escape(quote)
    return re.sub(
        rf'(?s){mark}(.*?){mark}|"(?:[^"\\]|\\.)*"|(?<=[{{,])\s*([^\s"<{{}}\[\],:][^"{{}}\[\],:]*)(?=:)', quoted, text
    )


def _keyed(argument: str, text: str, properties: Mapping[str, Schema]) -> dict[str, object]:
    before, between, after = (re.escape(each.strip("\n")) for each in re.split("KEY|VALUE", argument))
    between, line = between.replace("><", r">\s*<"), r"\n?" * ("\n" in argument)
    pattern = rf"(?s){before}(.*?){between}{line}(.*?){line}{after}"
    return {key: _typed(value, properties.get(key, {})) for key, value in re.findall(pattern, text)}


def _typed(text: str, schema: Schema) -> object:
    """A string is written bare, and anything else as JSON."""
    kinds = {kind for each in (schema, *cast(list[Schema], schema.get("anyOf", []))) for kind in _kinds_of(each)}
    with suppress(ValueError):
        value = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        fits = kinds - {"string", "null"} or isinstance(value, str) or (value is None and "null" in kinds)
        if not is_bare(schema) and (fits or "string" not in kinds):
            return value
    return text


def _kinds_of(schema: Schema) -> list[object]:
    kinds = schema.get("type", [])
    return kinds if isinstance(kinds, list) else [kinds]


def is_bare(schema: Schema) -> bool:
    """Whether it allows any string, or only listed ones."""
    return schema.get("type") == "string" and schema.keys() <= _NOTES


def properties_of(parameters: Schema) -> dict[str, Schema]:
    given = parameters.get("properties")
    return {
        key: each if isinstance(each, dict) else {} for key, each in (given if isinstance(given, dict) else {}).items()
    }
