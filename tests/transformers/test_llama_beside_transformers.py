"""What the Llama example reads from a folder, run by the NumPy reference, against transformers on the same folder."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from bench.model_reference import kl_divergence, reference_logits
from examples.llama import from_hugging_face
from tests.examples.test_llama_example import IDS, LLAMA_3_ROPE, random_weights, write_folder

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 12}
CASES = {
    "tied, with its own output": ("llama", {"tie_word_embeddings": True}),
    "tied, with only the output": ("llama", {"tie_word_embeddings": True}),
    "linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 3.0}}),
    "llama3": ("llama", {"rope_scaling": LLAMA_3_ROPE}),
    "yarn": ("qwen3", {"rope_scaling": YARN}),
    "yarn, tuned": ("llama", {"rope_scaling": YARN | {"truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}}),
    "a window": ("mistral", {"sliding_window": 5}),
    "a window in one layer": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "a window switched off": ("qwen2", {"use_sliding_window": False, "sliding_window": 5, "max_window_layers": 0}),
}


@pytest.mark.parametrize("case", CASES)
def test_logits(tmp_path, case):
    architecture, changes = CASES[case]
    weights = random_weights(architecture)
    if "only the output" in case:
        del weights["token_embd.weight"]
    folder = write_folder(tmp_path, weights, architecture, **changes)
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([IDS])).logits[0]
    assert kl_divergence(expected.numpy(), reference_logits(from_hugging_face.load(folder, "F32"), IDS)).mean() < 1e-8
