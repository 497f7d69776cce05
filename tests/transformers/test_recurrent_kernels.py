"""The recurrent layers' kernels beside transformers' own code, which was written apart from our float64 oracle."""

import numpy as np
import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as theirs

import vkgemm as vg


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


@pytest.mark.parametrize("tokens", [1, 19])
def test_the_gated_delta_rule(device, tokens):
    keys, gates = (2, tokens, 2, 32), (2, tokens, 4)
    q, k, v, g, beta, state = normal(keys, keys, (*gates, 40), gates, gates, (2, 4, 32, 40))
    operands = (q, k, v, -np.abs(g), 1 / (1 + np.exp(beta)))
    expected, new_state = theirs.torch_recurrent_gated_delta_rule(
        *map(torch.tensor, operands), torch.tensor(state), output_final_state=True, use_qk_l2norm_in_kernel=True
    )
    np.testing.assert_allclose(vg.gated_delta_rule(*operands, state, normalize_qk=True), expected, atol=1e-5)
    np.testing.assert_allclose(state, new_state, atol=1e-5)


@pytest.mark.parametrize("tokens", [1, 19])
def test_the_convolution(device, tokens):
    x, state, weight, bias = normal((2, 50, tokens), (2, 50, 4), (50, 4), 50)
    new_state = torch.tensor(state)
    expected = theirs.causal_conv1d_update(torch.tensor(x), new_state, torch.tensor(weight), torch.tensor(bias), "silu")
    y = vg.causal_conv(x.swapaxes(1, 2), weight, state, bias=bias, activation="silu")
    np.testing.assert_allclose(y.swapaxes(1, 2), expected, atol=1e-5)
    np.testing.assert_array_equal(state, new_state)
