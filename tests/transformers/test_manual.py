"""The manual's `py` examples, which need PyTorch, each as a program of its own. tests/docs runs the `python` ones."""

import os
import shlex
import string
import subprocess
import sys
from contextlib import contextmanager

import gguf
import pytest
import transformers

from tests.support.checkpoints import WORDS, random_model, write_folder, write_gguf
from tests.support.pages import HUB_NAME, PAGES, blocks
from tests.support.paths import ROOT
from tests.support.served import free_port, listening
from tests.support.vision import random_image, write_vision_folder

GGUF_NAME = "model-Q4_K_M.gguf"
VISION_NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
PIPELINE_NAME = "black-forest-labs/FLUX.1-schnell"
TEMPLATE = "{{ messages[0].content }}"
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
VARIABLES = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": LOOPBACK, "PYTHONPATH": str(ROOT)}
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=1"]

IMPORTS = "import torch, transformers\nfrom vkgemm.transformers import load\n"
ON_CPU = f"transformers.AutoModelForCausalLM.from_pretrained({HUB_NAME!r})"
LOGITS_ARE_THE_CPUS = f"""
import transformers
from tests.support.checkpoints import assert_same_logits, with_weights_of
assert_same_logits(model(**inputs).logits, with_weights_of(model, {ON_CPU})(inputs["input_ids"].cpu()).logits)
"""
# By a part of an example: what its page leaves to the reader, and what must hold after it.
AROUND = {
    "fallbacks()": ("", "torch.testing.assert_close(y, model.cpu()(x.cpu()), rtol=1e-4, atol=1e-5)"),
    "CompileConfig": (
        f"""{IMPORTS}
model, inputs = {ON_CPU}.to("vk"), dict(input_ids=torch.tensor([[5, 6, 7]], device="vk"), max_new_tokens=4)
""",
        "assert torch._dynamo.utils.counters['stats']['unique_graphs']",
    ),
    f'load("{HUB_NAME}"': ("", LOGITS_ARE_THE_CPUS),
    f'load("{VISION_NAME}"': (
        "",
        LOGITS_ARE_THE_CPUS.replace(
            ON_CPU, f"transformers.AutoModelForImageTextToText.from_pretrained({VISION_NAME!r})"
        ).replace('inputs["input_ids"].cpu()', '**inputs.to("cpu")'),
    ),
    "Trainer(": (
        "import datasets\ndataset = datasets.Dataset.from_dict({'text': ['abcd'] * 2})",
        "assert any(each.any() for name, each in peft.load_peft_weights('adapter', 'cpu').items() if 'lora_B' in name)",
    ),
    "dequantize(": (
        f"{IMPORTS}import peft\nbase = load({GGUF_NAME!r})[0]\n"
        "peft.get_peft_model(base, peft.LoraConfig()).save_pretrained('adapter')",
        "from transformers import AutoModel\nassert AutoModel.from_pretrained('merged').dtype == torch.bfloat16",
    ),
    "generate_batch(": (
        f"{IMPORTS}texts, (model, tokenizer) = ['ab', 'cde'], load({GGUF_NAME!r})",
        "assert [len(each.generated_tokens) for each in answers.values()] == [100, 100]",
    ),
    PIPELINE_NAME: (
        f"""
import functools
from tests.diffusers.pipelines import flux, write_gguf
(tiny := flux()).save_pretrained({PIPELINE_NAME!r})
write_gguf("flux1-schnell-Q4_K_S.gguf", tiny.transformer.state_dict())
small = dict(height=16, width=16, num_inference_steps=2, max_sequence_length=8)  # for a CPU driver
type(tiny).__call__ = functools.partialmethod(type(tiny).__call__, **small)
""",
        "from PIL import Image\nassert Image.open('out.png').entropy() > 3",
    ),
    "openai.OpenAI(": ("", "assert reply.usage.completion_tokens and reply.choices[0].message.content"),
    "init_process_group": (
        "import torch\nmodel = torch.nn.Linear(2, 1)",
        """
model(torch.ones(3, 2, device="vk")).sum().backward()
assert model.module.weight.grad.tolist() == [[3, 3]]
torch.distributed.destroy_process_group()
""",
    ),
}


def add_vocabulary(writer):
    special = {"<unk>": gguf.TokenType.UNKNOWN, "<s>": gguf.TokenType.CONTROL, "</s>": gguf.TokenType.CONTROL}
    letters = ["▁", *string.printable][: WORDS - len(special)]
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*special, *letters])
    writer.add_token_types([*special.values()] + [gguf.TokenType.NORMAL] * len(letters))
    writer.add_token_scores([0.0] * WORDS)
    writer.add_unk_token_id(0)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template(TEMPLATE)


@pytest.fixture
def folder(tmp_path):
    """Tiny models bear the names that the examples use. They never choose the end token."""
    model = random_model(num_hidden_layers=1, max_position_embeddings=128)
    model.lm_head.weight.data[:3] = 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(write_folder(tmp_path / HUB_NAME, model))
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(tmp_path / HUB_NAME)
    write_gguf(tmp_path / GGUF_NAME, model, "llama", add_vocabulary)
    return tmp_path


@contextmanager
def server(page, folder):
    """The page's own command, on a free port, and with steps that a CPU driver compiles soon. Gives its address."""
    (command,) = [line for code in blocks(page, "sh") for line in code.splitlines() if line.startswith("vkgemm serve")]
    host, port = "127.0.0.1", free_port()
    flags = f"--host {host} --port {port} --context 32 --cache-tokens 256 --step-tokens 4 --requests 4"
    words = [sys.executable, "-m", *shlex.split(f"{command} {flags}")]
    with listening(words, port, cwd=folder, env=os.environ | VARIABLES):
        yield f"{host}:{port}"


def run(program, folder):
    (folder / "example.py").write_text(program, encoding="utf-8")
    command = [sys.executable, *(TORCHRUN if "LOCAL_RANK" in program else []), "example.py"]
    done = subprocess.run(command, cwd=folder, env=os.environ | VARIABLES, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-6000:]


EXAMPLES = {f"{page}-{number}": (page, code) for page in PAGES for number, code in enumerate(blocks(page, "py"), 1)}
IN_CI = ("README.md-1", "docs/pytorch.md-1", "docs/several_gpus.md-1")  # each takes up to 45 s


def test_each_example_has_one_check():
    parts = [[part for part in AROUND if part in code] for _, code in EXAMPLES.values()]
    assert [len(each) for each in parts] == [1] * len(EXAMPLES)
    assert set(IN_CI) <= set(EXAMPLES)
    assert {part for (part,) in parts} == set(AROUND)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("page", "code"),
    [pytest.param(*each, id=name, marks=[pytest.mark.rare] * (name not in IN_CI)) for name, each in EXAMPLES.items()],
)
def test_an_example_runs(page, code, folder):
    if VISION_NAME in code:
        write_vision_folder(folder / VISION_NAME, "llava")
        random_image().save(folder / "photo.jpg")
    ((given, check),) = [around for part, around in AROUND.items() if part in code]
    program = "\n".join((given, code, check))
    if "openai" in code:
        assert "localhost:8000" in code
        with server(page, folder) as address:
            run(program.replace("localhost:8000", address), folder)
    else:
        run(program, folder)
