"""`load(activations="int8")`. The same model on the CPU, with the decoded weights, is the oracle."""

import dataclasses

import pytest
import torch

import vkgemm as vg
from tests.support.checkpoints import EXPERTS, random_ids, random_model, write_folder
from vkgemm._oracle import tolerances
from vkgemm.transformers import load


def logits_and_products(model, ids):
    """The last of three calls is a replay."""
    with torch.no_grad():
        for _ in range(3):
            with vg.default_device().profile() as profile:
                logits = model(ids.to("vk")).logits.cpu()
    return logits, {event.operation for event in profile.events if event.kernel.startswith("matmul_bytes")}


@pytest.mark.parametrize(
    ("model_type", "changes", "products"),
    [
        ("llama", {}, {"linear"}),
        pytest.param("qwen3_moe", EXPERTS, {"linear", "moe_linear"}, marks=pytest.mark.rare),
    ],
)
def test_only_the_model_that_asked_rounds_its_activations(tmp_path, model_type, changes, products):
    cpu, ids = random_model(model_type, **changes), random_ids(1, 60)
    folder = write_folder(tmp_path, cpu)
    rounding, exact = (load(folder, format="Q8_0", activations=each)[0] for each in ("int8", None))
    logits, rounded = logits_and_products(rounding, ids)
    assert (rounded, logits_and_products(exact, ids)[1]) == (products, set())
    cpu.load_state_dict({name: each.cpu() for name, each in rounding.state_dict().items()})
    expected = cpu(ids).logits.detach()
    # The median, since a rounding can change a token's experts.
    assert ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < tolerances.RELAXED_SUMS


def test_it_is_refused_where_it_would_change_nothing(tmp_path, monkeypatch):
    folder, device = write_folder(tmp_path, random_model("llama")), vg.default_device()
    with pytest.raises(ValueError, match="must be None or \"int8\", not 'int4'"):
        load(folder, activations="int4")
    with pytest.raises(ValueError, match="needs quantized weights"):
        load(folder, activations="int8")
    monkeypatch.setattr(type(device), "caps", dataclasses.replace(device.caps, integer_dot=False), raising=False)
    with pytest.raises(vg.UnsupportedError, match="no instruction for integer dot products"):
        load(folder, format="Q8_0", activations="int8")
