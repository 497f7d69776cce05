"""The command's text through real pipes, to which Windows gives its code page. Elsewhere a variable does so."""

import os
import subprocess
import sys

import pytest

TEXT = "Ångström, 東京, 🙂"
# chat, with a model that gives its prompt back, once as it is and once in ASCII
ECHO = """
import sys, types
from vkgemm._cli import chat, main
def answer(prompt, show, on_drop):
    show(types.SimpleNamespace(text=prompt + "|" + ascii(prompt), is_reasoning=False))
    return types.SimpleNamespace(stop="end", answer_tokens=1)
chat._open = lambda options: types.SimpleNamespace(answer=answer)
sys.exit(main(["chat", "model", *sys.argv[1:]]))
"""


def chat(*arguments, piped=b""):
    code_page = {} if sys.platform == "win32" else {"PYTHONIOENCODING": "cp1252"}
    command = [sys.executable, "-c", ECHO, *arguments]
    done = subprocess.run(command, input=piped, env=os.environ | code_page, capture_output=True, timeout=60)
    return done.returncode, done.stdout.decode().splitlines(), done.stderr.decode().splitlines()


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_pipe_carries_utf8_both_ways(encoding, newline):
    prompt = f"a\n{TEXT}"
    piped = f"{prompt}\n".replace("\n", newline).encode(encoding)
    assert chat(piped=piped) == (0, ["a", f"{TEXT}|{prompt!a}"], [])


def test_an_argument_keeps_its_letters():
    assert chat(TEXT) == (0, [f"{TEXT}|{TEXT!a}"], [])


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_refused(encoding):
    assert chat(piped="Ångström".encode(encoding)) == (2, [], ["vkgemm: error: the prompt on stdin is not UTF-8"])


def test_an_error_is_utf8_too():
    status, _, (line,) = chat("hi", "--seed", TEXT)
    assert (status, TEXT in line) == (2, True)
