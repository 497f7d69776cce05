import pytest

import vkgemm as vg
from tests.support.paths import DATA
from vkgemm._oracle import reference
from vkgemm._plan.paths import PATHS, path_rejection

EXCERPT = DATA / "smollm2-excerpt.gguf"


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("layer", ["blk.10.ffn_down", "blk.11.ffn_down", "blk.11.attn_q", "blk.11.attn_v"])
def test_real_activations_meet_the_accuracy_contract(device, layer, path):
    if reason := path_rejection(path, device.caps):
        pytest.skip(reason)
    model = vg.load_gguf(EXCERPT)
    x, w = model[f"{layer}.input"], model[f"{layer}.weight"]
    y = vg.linear(x, vg.asarray(w, device=device), path=path)
    assert reference.row_error(y, reference.linear(x, w)) < 2e-3
