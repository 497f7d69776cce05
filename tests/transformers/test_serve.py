"""`vkgemm serve` on a tiny model, through OpenAI's own client. Each prompt alone on the CPU is the oracle."""

import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest
import torch
import transformers

from tests.support.checkpoints import random_ids, random_model, write_folder
from vkgemm._cli import main

openai = pytest.importorskip("openai", reason="the serve extra is not installed")
CONTEXT, CACHE = 300, 256


def text_of(ids):
    return " ".join(f"w{each}" for each in ids)


class Served:
    def __init__(self, folder, cpu, process, port):
        self.name, self.cpu, self.process = str(folder), cpu, process
        self.client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=300)

    def ask(self, ids, **options):
        messages, options = [{"role": "user", "content": text_of(ids)}], {"max_tokens": 8, "temperature": 0} | options
        return self.client.chat.completions.create(model=self.name, messages=messages, **options)

    def answer(self, ids, **options):
        return self.ask(ids, **options).choices[0].message.content

    def assert_greedy(self, ids, answer):
        """Near-ties aside: the cache is in float16."""
        tokens = [int(word[1:]) for word in answer.split()]
        logits = self.cpu(torch.tensor([ids + tokens])).logits[0, -9:-1]
        assert (len(tokens), (logits.max(1).values - logits[range(8), tokens]).max() < 2e-3) == (8, True)


@contextmanager
def serving(folder, cpu):
    cpu.generation_config.eos_token_id = cpu.config.eos_token_id = None
    tokenizer = transformers.AutoTokenizer.from_pretrained(write_folder(folder, cpu))
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(folder)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    flags = f"--port {port} --context {CONTEXT} --cache-tokens {CACHE} --step-tokens 4 --requests 4".split()
    flags += ["--device", "auto", "--max-memory", "2GB"]
    with subprocess.Popen([sys.executable, "-m", "vkgemm", "serve", folder, *flags]) as process:
        served = Served(folder, cpu, process, port)
        try:
            for _ in range(1200):
                assert process.poll() is None
                with suppress(openai.APIConnectionError):
                    served.client.models.list()
                    break
                time.sleep(0.25)
            yield served
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("served"), random_model()) as each:
        yield each


def prompt(length):
    return random_ids(1, length)[0].tolist()


@pytest.mark.thorough
def test_a_crowd_gets_its_answers_beside_clients_that_fail(served):
    """One test, so that one process starts the server."""

    def stream(ids):
        return "".join(each.choices[0].delta.content or "" for each in served.ask(ids, stream=True))

    def hang_up():
        with served.ask(prompt(3), max_tokens=200, stream=True) as chunks:
            next(each for each in chunks if each.choices[0].delta.content)

    refused = {
        f"at most {CONTEXT}": (prompt(CONTEXT), {}),
        f"holds at most {CACHE}": (prompt(CACHE), {}),
        "filled the KV cache": (prompt(CACHE - 2), {}),
        "top_p must lie": (prompt(2), {"top_p": 7}),
        "max_tokens must be": (prompt(2), {"max_tokens": 0}),
        "sequence_bias": (prompt(2), {"logit_bias": {"5": 1}}),
    }
    prompts = [prompt(length) for length in range(1, 33)]
    with ThreadPoolExecutor(40) as pool:
        gone, too_long = pool.submit(hang_up), pool.submit(stream, prompt(CACHE - 3))
        answers = [pool.submit(stream if len(each) % 2 else served.answer, each) for each in prompts]
        errors = [pool.submit(served.answer, ids, **options) for ids, options in refused.values()]
    for ids, each in zip(prompts, answers, strict=True):
        served.assert_greedy(ids, each.result())
    assert gone.exception() is None
    assert "filled the KV cache" in too_long.exception().message
    for cause, each in zip(refused, errors, strict=True):
        assert cause in each.exception().message
        assert each.exception().status_code == 400

    sampled = [served.answer(prompt(5), temperature=2, seed=seed) for seed in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]
    whole = served.answer(prompt(5))
    stopped = served.ask(prompt(5), stop=(stop := " ".join(whole.split()[1:3]))).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (whole[: whole.index(stop) + len(stop)], "stop")
    listening = [each.laddr.ip for each in psutil.Process(served.process.pid).net_connections() if not each.raddr]
    assert set() < set(listening) <= {"127.0.0.1", "::1"}


@pytest.mark.rare
def test_memory_is_flat_over_5000_requests(served):
    def resident_after(count):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda i: served.answer([3 + i % 90, 3 + i // 90], max_tokens=2), range(count)))
        server = psutil.Process(served.process.pid)  # on a CPU driver, the device's memory is among this
        return sum(each.memory_info().rss for each in (server, *server.children()))

    before = resident_after(1000)
    assert resident_after(5000) - before < 8 << 20


@pytest.mark.rare
def test_a_model_that_cannot_be_batched_takes_one_request_at_a_time(tmp_path):
    cpu = random_model("lfm2", layer_types=["conv", "full_attention"], max_position_embeddings=CONTEXT)
    with serving(tmp_path, cpu) as served:
        served.assert_greedy(prompt(5), served.answer(prompt(5)))
        last = served.ask(prompt(CONTEXT - 2))
        assert (last.usage.completion_tokens, last.choices[0].finish_reason) == (2, "length")


def test_a_port_in_use_and_a_missing_model_are_named(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = ["serve", "/no/such/model", "--host", "127.0.0.1", "--port", str(taken.getsockname()[1])]
        assert main(command) == 1
    assert "cannot listen on" in capsys.readouterr().err
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.cli.serving.utils.set_serve_log_level", lambda *_: None)
        assert main(command) == 1
    assert "no file or folder '/no/such/model'" in capsys.readouterr().err


@pytest.mark.rare
def test_a_model_past_max_memory_is_refused_by_size(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = str(unused.getsockname()[1])
    command = [sys.executable, "-m", "vkgemm", "serve", write_folder(tmp_path, random_model()), "--port", port]
    done = subprocess.run([*command, "--max-memory", "1KB"], capture_output=True, text=True, timeout=300)
    assert (done.returncode, "within max_memory" in done.stderr) == (1, True), done.stderr
