"""Tools, reasoning and schemas through OpenAI's client, on scripted answers. jsonschema judges what grammars allow."""

import json
import re

import jsonschema
import pydantic
import pytest

from tests.support.scripted import byte_tokenizer, scripted
from vkgemm.transformers._generation.tool_calls import SYNTAXES

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"type": "string", "enum": ["C", "F"]},
        "where": {"$ref": "#/$defs/place"},
    },
    "$defs": {"place": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
CLOCK = {"type": "object", "properties": {}, "additionalProperties": False}
SCHEMAS = {"get_weather": WEATHER, "clock": CLOCK}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": each}} for name, each in SCHEMAS.items()]
ARGUMENTS = {"city": '12 "a}b",\né', "days": 3, "where": [True]}
CALLS = [("get_weather", ARGUMENTS), ("clock", {})]
_CITY, _JSON = ARGUMENTS["city"], json.dumps(ARGUMENTS)
_BEGIN, _SEP, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"  # noqa: RUF001
_ALL, _ALL_END = _BEGIN.replace("call", "calls"), _END.replace("call", "calls")
_THINK = "<think>\nHm.\n</think>\n\n"
# Each as its maker's chat template writes the calls.
SAID = {
    "Qwen": f'{_THINK}<tool_call>\n{{"name": "get_weather", "arguments": {_JSON}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>',
    "Qwen3.5": f"{_THINK}<tool_call>\n<function=get_weather>\n<parameter=city>\n{_CITY}\n</parameter>\n"
    "<parameter=days>\n3\n</parameter>\n<parameter=where>\n[true]\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=clock>\n</function>\n</tool_call>",
    "GLM": f"{_THINK}<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>{_CITY}</arg_value>"
    "<arg_key>days</arg_key><arg_value>3</arg_value><arg_key>where</arg_key><arg_value>[true]</arg_value></tool_call>"
    "<tool_call>clock</tool_call>",
    "Gemma 4": f'<|channel>thought\nHm.<channel|><|tool_call>call:get_weather{{city:<|"|>{_CITY}<|"|>,days:3,'
    "where:[true]}<tool_call|><|tool_call>call:clock{}<tool_call|>",
    "gpt-oss": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
    f"to=functions.get_weather <|constrain|>json<|message|>{_JSON}",
    "Mistral": f"[THINK]Hm.[/THINK][TOOL_CALLS]get_weather[CALL_ID]a1b2c3d4e[ARGS]{_JSON}[TOOL_CALLS]clock[ARGS]{{}}",
    "Mistral Nemo": f'[TOOL_CALLS][{{"name": "get_weather", "arguments": {_JSON}}}, '
    '{"name": "clock", "arguments": {}}]',
    "DeepSeek R1": f"{_THINK}{_ALL}{_BEGIN}function{_SEP}get_weather\n```json\n{_JSON}\n```{_END}\n"
    f"{_BEGIN}function{_SEP}clock\n```json\n{{}}\n```{_END}{_ALL_END}",
    "DeepSeek V3.1": f"{_THINK}{_ALL}{_BEGIN}get_weather{_SEP}{_JSON}{_END}{_BEGIN}clock{_SEP}{{}}{_END}{_ALL_END}",
    "Llama 3": f'{{"name": "get_weather", "parameters": {_JSON}}}',
}
HELLO = {"model": "model.gguf", "messages": [{"role": "user", "content": "Hello"}]}


def tokenizer_of(family):
    marks = re.findall(r"\[/?[A-Z_]+\]|<(?!/?(?:function|parameter))[^<>]+>", SAID[family])
    return byte_tokenizer(dict.fromkeys(marks), SYNTAXES[family].signs)


@pytest.fixture(scope="module", params=SYNTAXES)
def family(request):
    with scripted(tokenizer_of(request.param)) as script:
        script.family = request.param
        yield script


@pytest.fixture(scope="module")
def qwen():
    with scripted(tokenizer_of("Qwen")) as script:
        yield script


def calls_in(message):
    return [(each.function.name, json.loads(each.function.arguments)) for each in message.tool_calls or ()]


def test_calls_and_reasoning_come_apart_from_the_text_whole_or_streamed(family):
    family.text = said = SAID[family.family]
    whole = family.client.chat.completions.create(**HELLO, tools=TOOLS).choices[0]
    with family.client.chat.completions.stream(**HELLO, tools=TOOLS) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in whole, streamed:
        assert calls_in(choice.message) == CALLS[: 1 + ("clock" in said)]
        assert (choice.finish_reason, choice.message.content or "") == ("tool_calls", "")
        assert getattr(choice.message, "reasoning_content", "") == "Hm." * ("Hm." in said)
    one = family.client.chat.completions.create(**HELLO, tools=TOOLS, parallel_tool_calls=False).choices[0]
    assert (calls_in(one.message), one.finish_reason) == (CALLS[:1], "tool_calls")


def test_a_call_that_is_cut_short_is_left_out(family):
    family.text = said = SAID[family.family]
    most = len(family.tokenizer.encode(said[: said.index("days")]))
    choice = family.client.chat.completions.create(**HELLO, tools=TOOLS, max_tokens=most).choices[0]
    assert (choice.finish_reason, choice.message.tool_calls, choice.message.content) == ("length", None, "")


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "get_weather"}}])
def test_whatever_a_forced_call_draws_fits_its_schema(family, choice):
    family.text = None
    reply = family.client.chat.completions.create(**HELLO, tools=TOOLS, tool_choice=choice, n=12, seed=0)
    assert [each.finish_reason for each in reply.choices] == ["tool_calls"] * 12
    calls = [calls_in(each.message) for each in reply.choices]
    for name, arguments in (call for each in calls for call in each):
        jsonschema.validate(arguments, SCHEMAS[name])
    assert {name for each in calls for name, _ in each} == (set(SCHEMAS) if choice == "required" else {"get_weather"})
    assert choice == "required" or {len(each) for each in calls} == {1}


def test_a_grammar_allows_what_the_model_would_write_itself(family):
    family.text = said = SAID[family.family]
    family.client.chat.completions.create(**HELLO, tools=TOOLS, tool_choice="required")
    # Those of other versions' templates.
    usual = said.replace("[CALL_ID]a1b2c3d4e", "").replace("weather\n<arg", "weather<arg").replace("key>\n", "key>")
    usual = usual.replace(', {"name": "clock", "arguments": {}}]', "]").replace("\\u00e9", "é")
    matcher = family.prompts.vocabulary.matcher_for(family.requests[-1].grammar)
    assert matcher.consume_tokens(family.tokenizer.encode(usual)), matcher.get_error()
    assert matcher.is_accepting()


class Trip(pydantic.BaseModel):
    city: str
    days: list[bool]


def test_a_schema_holds_after_any_reasoning(family):
    family.text = None
    reply = family.client.chat.completions.parse(**HELLO, response_format=Trip, n=8, seed=1)
    assert {type(each.message.parsed) for each in reply.choices} == {Trip}
    has_reasoned = any(getattr(each.message, "reasoning_content", "") for each in reply.choices)
    assert has_reasoned == ("Hm." in SAID[family.family])
    assert type(family.client.responses.parse(model="model.gguf", input="Hi", text_format=Trip).output_parsed) is Trip


def test_a_strict_tool_leaves_the_choice_to_the_model(qwen):
    qwen.text, strict = None, [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    reply = qwen.client.chat.completions.create(**HELLO, tools=strict, n=16, seed=0)
    assert {each.finish_reason for each in reply.choices} == {"stop", "tool_calls"}
    for _, arguments in (call for each in reply.choices for call in calls_in(each.message)):
        jsonschema.validate(arguments, WEATHER)


def test_gpt_oss_may_name_its_tool_before_the_channel():
    with scripted(tokenizer_of("gpt-oss")) as script:
        for before in ("", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"):
            script.text = before + " to=functions.clock<|channel|>commentary json<|message|>{}"
            message = script.client.chat.completions.create(**HELLO, tools=TOOLS).choices[0].message
            assert (calls_in(message), message.content) == (CALLS[1:], None)
        script.text = "<|channel|>final<|message|>Write to=functions.clock"
        message = script.client.chat.completions.create(**HELLO, tools=TOOLS).choices[0].message
        assert (message.tool_calls, message.content) == (None, "Write to=functions.clock")


def test_responses_has_an_item_for_each_part_and_takes_them_back(qwen):
    qwen.text = SAID["Qwen"].replace("<tool_call>", "Wait.\n<tool_call>", 1)
    asked = {"model": "model.gguf", "tools": [{"type": "function", **each["function"]} for each in TOOLS]}
    whole = qwen.client.responses.create(**asked, input="Hello", instructions="Be brief")
    assert qwen.prompt.endswith("[system]Be brief[user]Hello[assistant]")
    with qwen.client.responses.stream(**asked, input="Hello") as stream:
        streamed = stream.get_final_response()
    for response in whole, streamed:
        thought, _, *calls = response.output
        assert (response.status, thought.content[0].text, response.output_text) == ("completed", "Hm.", "Wait.")
        assert [(each.name, json.loads(each.arguments)) for each in calls] == CALLS
    result = {"type": "function_call_output", "call_id": whole.output[2].call_id, "output": "Rain"}
    qwen.client.responses.create(**asked, input=[{"role": "user", "content": "Hello"}, *whole.output, result])
    assert re.search(r'\[user]Hello\[assistant]Hm\.Wait\.\[.*"days": 3.*clock.*\[tool]Rain\[assistant]$', qwen.prompt)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["OpenAIChatCompletionsModel", "OpenAIResponsesModel"])
def test_an_agent_librarys_loop_calls_a_tool_and_reads_its_result(qwen, kind):
    import agents
    import openai

    @agents.function_tool
    def add(a: int, b: int) -> str:
        qwen.text = "It is five."
        return f"sum={a + b}"

    qwen.text = _THINK + '<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": 3}}\n</tool_call>'
    agents.set_tracing_disabled(True)  # or it would report to OpenAI
    model = getattr(agents, kind)("model.gguf", openai.AsyncOpenAI(base_url=qwen.client.base_url, api_key="key"))
    result = agents.Runner.run_sync(agents.Agent("adder", instructions="Add.", tools=[add], model=model), "2 + 3?")
    assert (result.final_output, "[tool]sum=5" in qwen.prompt) == ("It is five.", True)
