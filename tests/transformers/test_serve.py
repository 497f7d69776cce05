"""`vkgemm serve` on tiny models, through OpenAI's own client. Each prompt alone on the CPU is the oracle."""

import base64
import io
import json
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
import transformers

pytest.importorskip("openai", reason="the serve extra is not installed")
import jsonschema

from bench.serving import Client
from tests.support.checkpoints import STATEFUL, random_ids, random_model, write_folder
from tests.support.scripted import END, byte_tokenizer
from tests.support.served import free_port, listening, serving
from tests.support.vision import processor_for, random_image, write_vision_folder
from vkgemm._cli import main

CONTEXT, CACHE = 300, 256
FLAGS = f"--context {CONTEXT} --cache-tokens {CACHE} --step-tokens 4 --requests 4 --device auto --max-memory 2GB"


def text_of(ids):
    return " ".join(f"w{each}" for each in ids)


def prompt(length):
    return random_ids(1, length)[0].tolist()


def assert_greedy(cpu, ids, answer, **inputs):
    """Near-ties aside: the cache is in float16."""
    tokens = [int(word[1:]) for word in answer.split()]
    logits = cpu(input_ids=torch.tensor([ids + tokens]), **inputs).logits[0, -9:-1].detach()
    logits[:, cpu.generation_config.suppress_tokens or []] = -torch.inf
    assert (len(tokens), (logits.max(1).values - logits[range(8), tokens]).max() < 2e-3) == (8, True)


def write_endless(folder, cpu):
    cpu.generation_config.eos_token_id = cpu.config.eos_token_id = None
    tokenizer = transformers.AutoTokenizer.from_pretrained(write_folder(folder, cpu))
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.thorough
def test_a_crowd_gets_its_answers_beside_clients_that_fail(tmp_path):
    """One test, so that one process starts the server."""

    def stream(text):
        return "".join(each.choices[0].delta.content or "" for each in served.ask(text, stream=True))

    def hang_up():
        with served.ask("w3 w4", max_tokens=200, stream=True) as chunks:
            next(each for each in chunks if each.choices[0].delta.content)

    refused = {f"from 1 to {CACHE - 1}": (CACHE, {}), "top_p": (2, {"top_p": 7}), "max_tokens": (2, {"max_tokens": 0})}
    cpu, prompts = random_model(), [prompt(length) for length in range(1, 33)]
    with serving(write_endless(tmp_path, cpu), FLAGS, stderr=subprocess.PIPE, text=True) as served:
        with ThreadPoolExecutor(40) as pool:
            gone, filling = pool.submit(hang_up), pool.submit(served.ask, text_of(prompt(CACHE - 3)))
            answers = [pool.submit(stream if len(each) % 2 else served.answer, text_of(each)) for each in prompts]
            errors = [pool.submit(served.answer, "w5 " * count, **options) for count, options in refused.values()]
        for ids, each in zip(prompts, answers, strict=True):
            assert_greedy(cpu, ids, each.result())
        assert gone.exception() is None
        assert (filling.result().usage.completion_tokens, filling.result().choices[0].finish_reason) == (3, "length")
        for cause, each in zip(refused, errors, strict=True):
            assert (each.exception().status_code, cause in each.exception().message) == (400, True)

        sampled = [served.answer("w5 w6", temperature=2, seed=seed) for seed in (1, 1, 2)]
        assert sampled[0] == sampled[1] != sampled[2]
        addresses = [each.laddr.ip for each in psutil.Process(served.process.pid).net_connections() if not each.raddr]
        assert set() < set(addresses) <= {"127.0.0.1", "::1"}

        with served.ask("w5 w6", max_tokens=100, stream=True) as chunks:
            served.process.terminate()
            assert len("".join(each.choices[0].delta.content or "" for each in chunks).split()) == 100
        log = served.process.communicate(timeout=60)[1]
        assert served.process.returncode == 0
        assert not any(each in log.partition("Shutting down")[2] for each in ("Warning", "Error", "ERROR")), log


@pytest.mark.thorough
def test_odds_biases_penalties_and_a_schema_act_on_the_models_own_logits(tmp_path):
    tokenizer = byte_tokenizer()
    cpu = random_model(vocab_size=288, eos_token_id=tokenizer.convert_tokens_to_ids(END))  # padded, as real ones are
    cpu.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    ids, letters = tokenizer.encode("[user]abc[assistant]"), tokenizer.encode("abc")
    with serving(tmp_path, FLAGS) as served:
        odds = served.ask("abc", max_tokens=1, logprobs=True, top_logprobs=3).choices[0].logprobs.content[0]
        expected = cpu(torch.tensor([ids])).logits[0, -1].log_softmax(0).topk(3).values.tolist()
        assert [each.logprob for each in odds.top_logprobs] == pytest.approx(expected, abs=5e-3)

        penalties = {"frequency_penalty": 0.7, "presence_penalty": 0.4}
        said = tokenizer.encode(served.answer("abc", logit_bias=dict.fromkeys(map(str, letters), 60), **penalties))
        logits = cpu(torch.tensor([ids + said])).logits[0, -9:-1, letters]
        counts = torch.tensor([[said[:place].count(each) for each in letters] for place in range(8)])
        assert [letters[each] for each in (logits - 0.7 * counts - 0.4 * (counts > 0)).argmax(1)] == said

        schema = {"type": "object", "properties": {"a": {"enum": ["x", "é"]}, "b": {"type": "boolean"}}}
        schema |= {"required": ["a", "b"], "additionalProperties": False}
        wanted = {"type": "json_schema", "json_schema": {"name": "pair", "schema": schema}}
        with ThreadPoolExecutor(1) as pool:
            plain = pool.submit(served.answer, "abc", logit_bias={str(letters[0]): 100}, max_tokens=40)
            reply = served.ask("abc", response_format=wanted, n=3, temperature=1, seed=0, max_tokens=100)
        assert plain.result() == "a" * 40
        for each in reply.choices:
            jsonschema.validate(json.loads(each.message.content), schema)


@pytest.mark.rare
def test_memory_is_flat_over_5000_requests(tmp_path):
    def resident_after(count):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda i: served.answer(text_of([3 + i % 90, 3 + i // 90]), max_tokens=2), range(count)))
        server = psutil.Process(served.process.pid)  # on a CPU driver, the device's memory is among this
        return sum(each.memory_info().rss for each in (server, *server.children()))

    with serving(write_endless(tmp_path, random_model()), FLAGS) as served:
        while Client(f"http://127.0.0.1:{served.port}/v1").is_warming():  # which compiles kernels, once
            time.sleep(0.2)
        before = resident_after(1000)
        assert resident_after(5000) - before < 8 << 20


@pytest.mark.rare
@pytest.mark.parametrize("model_type", ["qwen3_5_text", "bloom"], ids=["a hybrid", "not recorded"])
def test_other_kinds_of_model_answer_several_clients(tmp_path, model_type):
    cpu, prompts = random_model(model_type, **STATEFUL.get(model_type, {})), [prompt(each) for each in (1, 5, 9)]
    with serving(write_endless(tmp_path, cpu), FLAGS) as served, ThreadPoolExecutor(3) as pool:
        for ids, answer in zip(prompts, pool.map(served.answer, map(text_of, prompts)), strict=True):
            assert_greedy(cpu, ids, answer)


@pytest.mark.rare
def test_a_model_that_sees_is_given_the_image(tmp_path):
    cpu, image, words = write_vision_folder(tmp_path, "gemma3"), random_image(), {"type": "text", "text": "w7"}
    image.save(png := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    with serving(tmp_path, FLAGS) as served:
        seen = served.answer([{"type": "image_url", "image_url": {"url": url}}, words])
        assert_greedy(cpu, [3, 7, 4, 3, 5], served.answer("w7"))
    chat = [{"role": "user", "content": [{"type": "image", "image": image}, words]}]
    how = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor_for("gemma3").apply_chat_template(chat, **how)
    marks = torch.nn.functional.pad(inputs.token_type_ids, (0, 8))
    assert_greedy(cpu, inputs.input_ids[0].tolist(), seen, pixel_values=inputs.pixel_values, token_type_ids=marks)


@pytest.mark.rare
@pytest.mark.skipif(not shutil.which("nginx"), reason="nginx is not on the PATH")
def test_two_replicas_behind_nginx_share_the_load_and_outlive_each_other(tmp_path):
    cpu, port = random_model(), free_port()
    folder, page = write_endless(tmp_path / "model", cpu), Path(__file__).parents[2] / "docs/serve.md"
    with serving(folder, FLAGS) as first, serving(folder, FLAGS) as second:
        config = page.read_text().partition("```nginx")[2].partition("```")[0]
        config = config.replace("listen 8000", f"listen 127.0.0.1:{port}")
        for address, each in (("gpu-a:8000", first), ("gpu-b:8000", second)):
            config = config.replace(address, f"127.0.0.1:{each.port}")
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        own = "access_log off;" + "".join(f"{each}_temp_path {tmp_path / each};" for each in kinds)
        main_block = f"user {tmp_path.owner()} {tmp_path.group()}; daemon off; pid nginx.pid; events {{}}"
        (path := tmp_path / "nginx.conf").write_text(f"{main_block} http {{{own}{config}}}")
        with listening(["nginx", "-e", "stderr", "-p", tmp_path, "-c", path], port) as proxy:
            prompts = [prompt(length) for length in range(1, 9)]
            with ThreadPoolExecutor(8) as pool:
                for ids, answer in zip(prompts, pool.map(proxy.answer, map(text_of, prompts)), strict=True):
                    assert_greedy(cpu, ids, answer)
            for each in (first, second):
                metrics = each.client.get(f"http://127.0.0.1:{each.port}/metrics", cast_to=str)
                assert 'vkgemm_tokens_total{kind="generated"}' in metrics
            first.process.terminate()
            first.process.wait(60)
            for ids in prompts[:3]:
                chunks = proxy.ask(text_of(ids), stream=True)
                assert_greedy(cpu, ids, "".join(each.choices[0].delta.content or "" for each in chunks))


def test_a_port_in_use_and_a_missing_model_are_named(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = ["serve", "/no/such/model", "--host", "127.0.0.1", "--port", str(taken.getsockname()[1])]
        assert main(command) == 1
    assert "cannot listen on" in capsys.readouterr().err
    assert main(command) == 1
    assert "no file or folder '/no/such/model'" in capsys.readouterr().err


@pytest.mark.rare
def test_a_model_past_max_memory_is_refused_by_size(tmp_path):
    folder, flags = write_folder(tmp_path, random_model()), ["--port", str(free_port()), "--max-memory", "1KB"]
    command = [sys.executable, "-m", "vkgemm", "serve", folder, *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, "within max_memory" in done.stderr) == (1, True), done.stderr
