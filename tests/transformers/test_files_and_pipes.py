"""A tiny model through `load` and the real command, for what Windows treats differently."""

import gc
import json
import shutil
import subprocess
import sys

import pytest
import torch

from tests.support.held_files import is_held
from tests.transformers.test_chat import Rig
from tests.transformers.test_converted_files import FILES, assert_holds_the_source
from vkgemm.transformers import load

TEXT = "Å東🙂"


@pytest.fixture
def saved(capsys, monkeypatch, tmp_path):
    rig = Rig(capsys, monkeypatch)
    rig.model.save_pretrained(tmp_path)
    rig.tokenizer.save_pretrained(tmp_path)
    return rig


@pytest.fixture
def no_collector():
    """A file that only a cycle holds would be released at any time, or never."""
    gc.disable()
    yield
    gc.enable()


def test_a_loaded_gguf_file_can_be_deleted(tmp_path, saved, no_collector):
    path = shutil.copy(FILES["granite"], tmp_path / "model.gguf")
    model, _ = load(path, tokenizer=tmp_path)
    assert not is_held(path)
    path.unlink()
    assert_holds_the_source(model, "granite")


@pytest.mark.parametrize("options", [{}, {"format": "Q8_0"}, {"dtype": torch.float32}])
def test_a_loaded_folder_can_be_deleted(tmp_path, saved, no_collector, options):
    model, _ = load(tmp_path, **options)
    assert model.device.type == "vk"
    assert not any(map(is_held, list(tmp_path.iterdir())))


@pytest.mark.rare
def test_the_command_answers_a_pipe_as_the_cpu_does(tmp_path, saved):
    command = [sys.executable, "-m", "vkgemm", "chat", tmp_path, "--max-tokens", "4", "--json"]
    done = subprocess.run(command, input=TEXT.encode(), capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr
    answer, prompt = json.loads(done.stdout), f"user:{TEXT}assistant:"
    assert (answer["text"], answer["prompt_tokens"]) == (saved.expected(TEXT, count=4), len(prompt.encode()) + 1)
