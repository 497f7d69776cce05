"""Products with weights in the host's memory."""

import numpy as np
import pytest

import vkgemm as vg
from vkgemm._engine.host_memory import host_room, moved_to_host
from vkgemm._oracle import reference, tolerances
from vkgemm._weights.samples import random_weights


@pytest.fixture(autouse=True)
def _needs_a_bus(device):
    if not host_room(device):
        pytest.skip("an integrated GPU's memory is the host's already")


def is_copied(function, *operands):
    return vg.explain(function, *operands)._dispatches[0].module == "copy"


@pytest.mark.parametrize("format", ["Q4_0", "BF16"])
@pytest.mark.parametrize(("m", "rows", "copies"), [(1, 24, False), (300, 24, True), (300, 16, False)])
def test_only_weights_that_many_tiles_read_are_copied_across(device, format, m, rows, copies):
    w, x = random_weights(format, (24, 64)), np.random.default_rng(0).standard_normal((m, 64), np.float32)
    moved = moved_to_host(vg.asarray(w, device=device))[:rows]
    assert is_copied(vg.linear, x, moved) == (copies or (format == "BF16" and m > 1))  # dense rows can be copied alone
    assert reference.row_error(vg.linear(x, moved), reference.linear(x, w[:rows])) < tolerances.PRODUCT


@pytest.mark.parametrize(("tokens", "copies"), [(1, False), (40, True)])
def test_experts_cross_once_for_many_tokens(device, tokens, copies):
    rng, w = np.random.default_rng(0), random_weights("Q4_0", (4, 16, 64))
    x, ids = rng.standard_normal((tokens, 64), np.float32), rng.integers(4, size=(tokens, 2))
    moved = moved_to_host(vg.asarray(w, device=device))
    assert is_copied(vg.moe_linear, x, moved, ids) == copies
    assert reference.row_error(vg.moe_linear(x, moved, ids), reference.moe_linear(x, w, ids)) < tolerances.PRODUCT
