"""Each field of OpenAI's API, and the server's limits, on scripted answers."""

import http.client
import json
import time
import tracemalloc
import typing

import openai
import pytest
import tokenizers
import transformers
from openai.types import completion_create_params as completions
from openai.types.chat import completion_create_params as chats
from openai.types.responses import response_create_params as responses

from bench import serving
from tests.support.scripted import CONTEXT, END, byte_tokenizer, scripted
from vkgemm.transformers._api import fields, guards, jobs
from vkgemm.transformers._api.answers import Answer
from vkgemm.transformers._api.prompts import Ask
from vkgemm.transformers._api.response_fields import Responding
from vkgemm.transformers._serving.requests import Output, Request

CHAT, COMPLETE, RESPOND = "/v1/chat/completions", "/v1/completions", "/v1/responses"
HELLO = {"model": "model.gguf", "messages": [{"role": "user", "content": "Hello"}]}
BODIES = {
    CHAT: HELLO,
    COMPLETE: {"model": "model.gguf", "prompt": "Hi"},
    RESPOND: {"model": "model.gguf", "input": "Hi"},
}
TOOL = {"type": "function", "function": {"name": "clock"}}


@pytest.fixture(scope="module")
def shared():
    with scripted(byte_tokenizer(["<think>", "</think>"], ["enable_thinking"])) as script:
        yield script


@pytest.fixture
def script(shared):
    shared.text, shared.ends = "Hello", True
    return shared


def send(script, path, body=None, **headers):
    connection = http.client.HTTPConnection(script.url.removeprefix("http://"), timeout=60)
    data = body if isinstance(body, bytes | None) else json.dumps(body)
    connection.request("GET" if body is None else "POST", path, data, headers)
    with connection.getresponse() as response:
        status, text = response.status, response.read().decode()
    connection.close()
    return status, text


def until(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


# For each field that is not refused: a value, and where it must then show. The rest have tests of their own.
REACHES = {
    "temperature": (0.5, lambda each: each.options["temperature"]),
    "top_p": (0.5, lambda each: each.options["top_p"]),
    "frequency_penalty": (-1, lambda each: each.options["frequency_penalty"]),
    "presence_penalty": (2, lambda each: each.options["presence_penalty"]),
    "seed": (7, lambda each: each.options["seed"]),
    "logit_bias": ({"5": -100}, lambda each: {str(token): bias for token, bias in each.bias.items()}),
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), (3, lambda each: each.max_tokens)),
}
TESTED_APART = {"model", "messages", "prompt", "input", "instructions", "n", "stop", "stream", "stream_options", "echo"}
TESTED_APART |= {"logprobs", "top_logprobs", "include", "tools", "tool_choice", "parallel_tool_calls"}
TESTED_APART |= {"response_format", "text", "reasoning_effort", "reasoning"}
LABELS = {"user", "metadata", "safety_identifier", "prompt_cache_key"}
ONLY_AS_DEFAULT = {"store": True, "service_tier": "flex", "modalities": ["audio"], "verbosity": "low", "best_of": 2}
ONLY_AS_DEFAULT |= {"suffix": "end", "background": True, "truncation": "auto"}


@pytest.mark.parametrize(
    ("path", "theirs", "ours"),
    [
        (CHAT, chats.CompletionCreateParamsStreaming, fields.Chat),
        (COMPLETE, completions.CompletionCreateParamsStreaming, fields.Completion),
        (RESPOND, responses.ResponseCreateParamsStreaming, Responding),
    ],
)
def test_every_field_of_openais_client_is_honoured_or_refused_by_name(script, path, theirs, ours):
    for name in typing.get_type_hints(theirs):
        if name in REACHES:
            value, found_in = REACHES[name]
            assert send(script, path, BODIES[path] | {name: value})[0] == 200
            assert found_in(script.requests[-1]) == value
        elif name not in ours.model_fields or name not in TESTED_APART | LABELS:
            assert name in ONLY_AS_DEFAULT or name not in ours.model_fields
            status, text = send(script, path, BODIES[path] | {name: ONLY_AS_DEFAULT.get(name, "x")})
            assert (status, json.loads(text)["error"]["param"]) == (400, name)
        if name not in BODIES[path]:
            assert send(script, path, BODIES[path] | {name: None})[0] == 200


@pytest.mark.parametrize("role", ["user", "tool", "system"])
def test_only_a_system_message_can_spell_a_control_token(script, role):
    text = f"é{END}{END} <think>"
    message = {"role": role, "content": text} | ({"tool_call_id": "a"} if role == "tool" else {})
    assert send(script, CHAT, HELLO | {"messages": [message]})[0] == 200
    assert script.prompt == f"[{role}]{text}[assistant]"
    assert sum(each > 255 for each in script.requests[-1].tokens) == 3 * (role == "system")


def _user(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"stop": "\ud83d"}, "Invalid JSON"),
        ({"stop": ""}, "stop"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"n": 129}, "n: "),
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": 7}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"logit_bias": {"999": 1}}, "logit_bias: a token must be"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages"),
        (_user("refuse"), "the template refuses"),
        (_user("a" * CONTEXT), "takes from 1 to 4,095"),
        (_user([{"type": "image_url", "image_url": {"url": "http://127.0.0.1/a.png"}}]), "cannot see"),
        (_user([{"type": "input_audio", "input_audio": {}}]), "input_audio"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "no variable 'chat_template'"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"generation_config": '{"num_beams": 2}'}, "generation_config.num_beams"),
        ({"tools": [TOOL]}, "tools: this model's chat template"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"reasoning_effort": "low"}, "reasoning_effort"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": 3}}}},
            "response_f",
        ),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "a", "schema": {"title": "a" * 2**20}},
                }
            },
            "at most 1,048,576 bytes",
        ),
    ],
)
def test_a_mistake_is_refused_by_name_before_the_engine_sees_it(script, more, cause):
    before = len(script.requests)
    status, text = send(script, CHAT, HELLO | more)
    assert (status, len(script.requests)) == (400, before)
    assert cause in json.loads(text)["error"]["message"]


def test_what_is_too_large_is_refused_in_little_memory(script, monkeypatch):
    body = json.dumps(HELLO | _user("a b " * 2_500_000)).encode()
    assert send(script, CHAT, HELLO)[0] == 200  # the first chat encodes the marks of reasoning
    monkeypatch.setattr(script.tokenizer, "encode", None)  # whose memory Python cannot count
    monkeypatch.setattr(script.prompts, "_plain", None)  # through which a chat reaches the tokenizers
    tracemalloc.start()
    try:
        assert "too many for 4,096 tokens" in send(script, CHAT, body)[1]
        assert send(script, CHAT, b"[" * 1_000_000)[0] == 400
        assert send(script, CHAT, b"", **{"Content-Length": str(guards.MOST_BODY_BYTES + 1)})[0] == 413
        assert tracemalloc.get_traced_memory()[1] < 10 * len(body)
    finally:
        tracemalloc.stop()


def test_other_servers_options_and_a_developers_message_arrive(script):
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Be brief"}]}, *HELLO["messages"]]
    more = {"top_k": 3, "min_p": 0.1, "logit_bias": {}, "generation_config": '{"repetition_penalty": 1.5, "top_k": 9}'}
    reply = script.client.chat.completions.create(model="model.gguf", messages=messages, extra_body=more)
    assert script.prompt == "[system]Be brief[user]Hello[assistant]"
    assert script.requests[-1].options.items() >= {"top_k": 3, "min_p": 0.1, "repetition_penalty": 1.5}.items()
    assert script.requests[-1].turn_end == len("[system]Be brief[user]Hello") - 1
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.prompt_tokens_details.cached_tokens) == (38, 6, 2)
    with pytest.raises(openai.NotFoundError, match="has only"):
        script.client.chat.completions.create(**HELLO | {"model": "another"})


@pytest.mark.parametrize(("effort", "ending"), [("none", "<think>\n\n</think>\n\n"), ("medium", "<think>\n")])
def test_an_effort_turns_reasoning_on_or_off(script, effort, ending):
    script.client.chat.completions.create(**HELLO, reasoning_effort=effort)
    script.client.responses.create(**BODIES[RESPOND], reasoning={"effort": effort})
    assert {script.tokenizer.decode(each.tokens).partition("[assistant]")[2] for each in script.requests[-2:]} == {
        ending
    }


@pytest.mark.parametrize(
    ("stop", "text", "finish"),
    [(".", "é aab", "stop"), (["Then", "ab"], "é a", "stop"), ("Then?", "é aab. Then", "length")],
)
def test_an_answer_is_cut_before_a_stop_but_reasoning_is_not(script, stop, text, finish):
    script.text = "<think>\nab. Then\n</think>\n\né aab. Then"
    asked = HELLO | {"stop": stop, "max_tokens": len(script.tokenizer.encode(script.text))}
    whole = script.client.chat.completions.create(**asked).choices[0]
    chunks = [each.choices[0] for each in script.client.chat.completions.create(**asked, stream=True)]
    assert (whole.message.content, whole.message.reasoning_content, whole.finish_reason) == (text, "ab. Then", finish)
    assert ("".join(each.delta.content or "" for each in chunks), chunks[-1].finish_reason) == (text, finish)


def test_a_stream_of_several_answers_ends_with_their_usage_and_done(script):
    _, text = send(script, CHAT, HELLO | {"n": 2, "stream": True, "stream_options": {"include_usage": True}})
    *chunks, usage, done = (each.removeprefix("data: ") for each in text.strip().split("\n\n"))
    choices = [json.loads(each)["choices"][0] for each in chunks]
    for place in range(2):
        assert "".join(each["delta"].get("content", "") for each in choices if each["index"] == place) == "Hello"
    assert (done, json.loads(usage)["usage"]["completion_tokens"]) == ("[DONE]", 12)
    assert len({each.options["seed"] for each in script.requests[-2:]}) == 2


def test_logprobs_have_each_tokens_bytes(script):
    script.text = "aé"
    listed = script.client.chat.completions.create(**HELLO, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert [(each.bytes, each.logprob, len(each.top_logprobs)) for each in listed] == [
        ([b], -0.5, 2) for b in "aé".encode()
    ]
    odds = script.client.completions.create(**BODIES[COMPLETE], logprobs=1).choices[0].logprobs
    assert (odds.tokens[0], odds.text_offset[:2], odds.top_logprobs[0]) == ("a", [2, 3], {"a": -0.5})
    response = script.client.responses.create(**BODIES[RESPOND], include=["message.output_text.logprobs"])
    assert len(response.output[0].content[0].logprobs) == 3


@pytest.mark.parametrize("prompt", [["a", "b"], [[64], [65]]])
def test_a_completion_takes_several_prompts_and_can_echo_them(script, prompt):
    reply = script.client.completions.create(model="model.gguf", prompt=prompt, n=2, echo=True)
    assert [each.text for each in reply.choices] == ["aHello", "aHello", "bHello", "bHello"]
    assert reply.usage.prompt_tokens == 2


def test_a_response_that_is_cut_short_is_incomplete(script):
    *_, last = script.client.responses.create(**BODIES[RESPOND], max_output_tokens=2, stream=True)
    whole = script.client.responses.create(**BODIES[RESPOND], max_output_tokens=2)
    assert last.type == "response.incomplete"
    for each in whole, last.response:
        assert (each.status, each.incomplete_details.reason, each.output_text) == (
            "incomplete",
            "max_output_tokens",
            "He",
        )


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_place_in_a_full_queue(script, monkeypatch, stream):
    monkeypatch.setattr(jobs, "MOST_OPEN", 1)
    script.ends, before = False, len(script.requests)
    connection = http.client.HTTPConnection(script.url.removeprefix("http://"))
    connection.request("POST", CHAT, json.dumps(HELLO | {"stream": stream}))
    assert until(lambda: len(script.requests) > before)
    assert send(script, CHAT, HELLO)[0] == 429
    connection.close()
    assert until(lambda: script.requests[-1].id in script.cancelled)
    script.ends = True
    assert send(script, CHAT, HELLO)[0] == 200


def test_only_this_machine_may_ask_by_default(script):
    for headers in ({"Origin": "https://example.com"}, {"Origin": "null"}, {"Host": "example.com"}, {"Host": "["}):
        assert send(script, CHAT, HELLO, **headers)[0] == send(script, "/v1/models", **headers)[0] == 403
    assert [send(script, "/health", Host=each)[0] for each in ("localhost:1", "[::1]:1")] == [200, 200]
    assert [send(script, path, {})[0] for path in ("/reset", "/load_model", "/docs")] == [404] * 3


def test_a_key_a_host_and_an_origin_can_be_asked_for_and_health_follows_the_engine():
    access = guards.Access("key", ["Box.lan"], ["https://example.com"])
    with scripted(byte_tokenizer(), access) as script:
        for wrong in ({}, {"Authorization": "Bearer kéy"}, {"Authorization": "key"}):
            assert send(script, CHAT, HELLO, **wrong)[0] == send(script, "/metrics", **wrong)[0] == 401
        key = {"Authorization": "Bearer key"}
        assert send(script, CHAT, HELLO, **key, Host="box.lan:80", Origin="https://example.com")[0] == 200
        metrics = send(script, "/metrics", **key)[1]
        assert 'vkgemm_tokens_total{kind="generated"} 6.0' in metrics
        assert "vkgemm_waiting 0.0" in metrics
        script.ends = False
        chunks = script.client.chat.completions.create(**HELLO, stream=True)
        assert send(script, "/health")[0] == 200
        script.fail("the device was lost")
        with pytest.raises(openai.APIError, match="the device was lost"):
            list(chunks)
        assert send(script, "/health")[0] == send(script, CHAT, HELLO, **key)[0] == 503


def test_the_benchmark_sends_each_of_its_loads(script, tmp_path):
    script.requests.clear()
    serving.main(f"--url {script.url}/v1 --history 1000 --tokens 3 --out {tmp_path / 'rows.json'}".split())
    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert [each["name"] for each in rows] == [*["completions"] * 4, "history", "turn", "chat", "schema"]
    turns = [each.tokens for each in script.requests if each.max_tokens == 1]
    assert turns == [turns[-1][:end] for end in (1000, 1200, 1400, 1600)]
    assert sum(bool(each.grammar) for each in script.requests) == 16 * serving.ROUNDS


@pytest.mark.parametrize(
    ("prompt", "answer", "text"),
    [
        ([256], [*b"\n", 0xFF, 256, 256], "\n\ufffd word word"),
        ([*"漢字語".encode()], [256, *"漢".encode()], " word漢"),
    ],
    ids=["a wrong byte after a right one", "a prompt that ends in bytes"],
)
def test_tokens_that_are_single_bytes_become_text(prompt, answer, text):
    words = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁word": 256}
    backend, steps = tokenizers.Tokenizer(tokenizers.models.BPE(words, [], byte_fallback=True)), tokenizers.decoders
    backend.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    reader = Answer(Ask(Request("", prompt, 9, frozenset(), {}), []), tokenizer)
    assert reader.read(Output("", token) for token in answer).text == text
