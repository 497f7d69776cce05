"""A server in this process, whose engine says what a test tells it to. Its tokenizer has a token for each byte."""

import asyncio
import socket
import threading
import time
from contextlib import contextmanager

import numpy as np
import openai
import tokenizers
import transformers
import uvicorn

from vkgemm._cli.images import read_image
from vkgemm.transformers._api.app import app_for
from vkgemm.transformers._api.guards import Access
from vkgemm.transformers._api.jobs import Jobs
from vkgemm.transformers._api.prompts import Model, Prompts
from vkgemm.transformers._serving.requests import Cancel, Load, Output, Report

END, CONTEXT = "<|stop|>", 4096
# It writes all that it is given, so that a test can see what reached it.
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for each in messages %}"
    "{% if each.content == 'refuse' %}{{ raise_exception('the template refuses') }}{% endif %}"
    "[{{ each.role }}]{{ each.reasoning_content }}{{ each.content }}"
    "{% if each.tool_calls %}{{ each.tool_calls | tojson }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def byte_tokenizer(marks=(), signs=()):
    """`marks` become special tokens, and `signs` stand in a comment of its chat template."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({each: token for token, each in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([END, *marks])
    template = TEMPLATE + "{# " + " ".join(signs) + " #}"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, chat_template=template)


class Script:
    """It takes the worker's place. With no `text`, it draws at random among the tokens that the grammar allows."""

    load = Load()

    def __init__(self, prompts):
        self.prompts, self.tokenizer, self.text = prompts, prompts.model.tokenizer, "Hello"
        self.requests, self.cancelled, self.ends = [], [], True

    def listen(self, on_report, on_end):
        loop = asyncio.get_running_loop()
        self._report = lambda outputs: loop.call_soon(on_report, Report(outputs, self.load))
        self.fail = lambda cause: loop.call_soon_threadsafe(on_end, cause)

    @property
    def prompt(self):
        return self.tokenizer.decode(self.requests[-1].tokens)

    def send(self, request):
        if isinstance(request, Cancel):
            self.cancelled.append(request.id)
            return
        self.requests.append(request)
        tokens = self._drawn(request) if self.text is None else self.tokenizer.encode(self.text + END * self.ends)
        outputs = []
        for count, token in enumerate(tokens[: request.max_tokens], 1):
            finish = "stop" if token in request.ends else "length" if count == request.max_tokens else None
            odds = None if request.logprobs is None else [(token, -0.5)] * (1 + request.logprobs)
            outputs.append(Output(request.id, token, finish, min(2, len(request.tokens) - 1), odds))
        asyncio.get_running_loop().create_task(self._say(outputs))

    async def _say(self, outputs):
        for each in outputs:  # one at a time, so that every mark is cut in every place
            self._report([each])
            for _ in range(4):
                await asyncio.sleep(0)

    def _drawn(self, request):
        matcher, tokens = self.prompts.vocabulary.matcher_for(request.grammar), []
        rng = np.random.default_rng(request.options["seed"])
        weights = np.ones(len(self.tokenizer))
        weights[256:] = weights[self.tokenizer.encode('"}]')] = 40  # so that it ends
        closer = self.tokenizer.encode("\n</parameter>\n")  # of a bare string, which chance would never spell
        while len(tokens) < request.max_tokens and not request.ends.intersection(tokens[-1:]):
            if rng.random() < 0.1 and matcher.validate_tokens(closer) == len(closer):
                tokens += closer[: matcher.try_consume_tokens(closer)]
                continue
            allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            odds = weights * allowed[: len(weights)]
            tokens.append(int(rng.choice(len(odds), p=odds / odds.sum())))
            assert matcher.consume_token(tokens[-1]), matcher.get_error()
        return tokens


@contextmanager
def scripted(tokenizer, access=None):
    """Gives the script, with OpenAI's own client as its `client`."""
    model = Model("./model.gguf", tokenizer, None, transformers.GenerationConfig(), len(tokenizer), CONTEXT)
    script = Script(prompts := Prompts(model, read_image))
    app = app_for([prompts], Jobs(script, tokenizer), access or Access())
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        thread = threading.Thread(target=server.run, args=[[listening]])
        thread.start()
        script.url = f"http://127.0.0.1:{listening.getsockname()[1]}"
        try:
            while thread.is_alive() and not server.started:
                time.sleep(0.01)
            with openai.OpenAI(base_url=f"{script.url}/v1", api_key="key", max_retries=0, timeout=60) as script.client:
                yield script
        finally:
            server.should_exit = server.force_exit = True
            thread.join()
