"""End tokens and sampling settings. The expected values follow llama.cpp's vocabulary and sampler code."""

import subprocess
import sys

import numpy as np
import pytest

from vkgemm._checkpoints.gguf_generation import generation_settings, stop_ids

NORMAL, CONTROL = 1, 3
DEFAULTS = {"do_sample": True, "temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}


def sampling(**keys):
    return generation_settings({f"general.sampling.{key}": value for key, value in keys.items()})


def vocabulary(**keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, {}),
        ({"temp": float(np.float32(0.6)), "top_k": 20}, DEFAULTS | {"temperature": 0.6, "top_k": 20}),
        ({"top_k": -1, "top_p": 1.5, "min_p": 0.0}, DEFAULTS | {"top_k": 0, "top_p": 1.0, "min_p": 0.0}),
        ({"temp": 0.0, "top_k": 20}, {"do_sample": False}),
        ({"penalty_repeat": 1.25}, {"repetition_penalty": 1.25}),
        ({"penalty_repeat": 1.25, "penalty_last_n": 0}, {}),
        ({"mirostat": 0, "mirostat_tau": 5.0, "xtc_probability": 0.0, "penalty_last_n": 64}, {}),
    ],
)
@pytest.mark.filterwarnings("error")
def test_sampling(keys, expected):
    assert sampling(**keys) == expected


@pytest.mark.parametrize(
    "keys", [{"mirostat": 2}, {"xtc_probability": 0.5}, {"sequence": "top_k"}, {"penalty_last_n": 9}]
)
def test_a_sampler_that_we_lack_is_named(keys):
    with pytest.warns(RuntimeWarning, match=f"general.sampling.{next(iter(keys))} cannot"):
        assert sampling(penalty_repeat=1.25, **keys) == {"repetition_penalty": 1.25}


@pytest.mark.parametrize("value", ["hot", float("nan"), [1.0]])
def test_a_setting_that_is_no_number(value):
    with pytest.raises(ValueError, match=r"general\.sampling\.temp must be a number"):
        sampling(temp=value)


def test_suppressed_tokens():
    assert generation_settings(vocabulary(tokens=[*"abc"], suppress_tokens=[2, -1, 3, 0])) == {
        "suppress_tokens": [2, 0]
    }


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"tokens": [*"abcd"], "eos_token_id": 3, "fim_sep_token_id": 1, "eot_token_id": 4}, [3, 1]),
        ({"tokens": ["</s>", "<|file_sep|>", "<|im_end|>"], "token_type": [NORMAL, CONTROL, NORMAL]}, [1, 2]),
        ({"tokens": ["</s>", "a"], "token_type": [CONTROL, CONTROL], "eos_token_id": 1}, [1, 0]),
        ({"tokens": ["<|end|>", "<|flush|>", "<|calls|>"], "token_type": [CONTROL] * 3}, [1, 2]),
        ({"model": "none", "eos_token_id": 7}, [7]),
    ],
)
def test_end_tokens(keys, expected):
    assert stop_ids(vocabulary(**keys)) == expected


def test_the_package_imports_neither_torch_nor_transformers():
    program = """if True:
        import pkgutil, sys, vkgemm._checkpoints as package
        for module in pkgutil.iter_modules(package.__path__, "vkgemm._checkpoints."):
            __import__(module.name)
        print("vkgemm._checkpoints.gguf_tokenizer" in sys.modules, {"torch", "transformers"} & set(sys.modules))
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "True set()"
