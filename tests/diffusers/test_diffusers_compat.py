"""What we assume of diffusers' insides."""

import diffusers
import gguf
import pytest
import torch

import vkgemm as vg
from tests.diffusers.pipelines import flux, wan
from tests.support.beside_cpu import assert_close, moved
from vkgemm._weights.samples import random_weights
from vkgemm.diffusers._compat import as_bytes, as_weights, may_be_unused, renamed, stays_float32


def test_blocks_keep_their_format_when_they_are_split_and_joined():
    weights = random_weights("Q4_K", (6, 256))
    front, back = as_bytes(torch.from_numpy(weights.blocks.reshape(6, -1).copy()), "Q4_K").chunk(2)
    assert back.quant_type == gguf.GGMLQuantizationType.Q4_K
    assert as_weights(torch.cat([back, front]))[:3] == weights[3:]
    assert as_weights(torch.ones(3)) is None


def test_a_model_knows_its_makers_names_and_its_float32_layers():
    model = wan().transformer
    assert list(renamed(model, {"model.diffusion_model.head.head.weight": torch.ones(1)})) == ["proj_out.weight"]
    assert stays_float32(model, "blocks.0.scale_shift_table")
    assert not stays_float32(model, "proj_out.weight")
    assert may_be_unused(model) == ["norm_added_q"]


@pytest.mark.parametrize("axis", [1, 2])
def test_its_rope_takes_two_dispatches_on_our_device_and_is_its_own_elsewhere(axis):
    flux().transformer.to("vk")
    served = diffusers.models.transformers.transformer_flux.apply_rotary_emb
    x, tables = torch.randn(2, 5, 5, 8), (torch.randn(5, 8), torch.randn(5, 8))
    expected, given = diffusers.models.embeddings.apply_rotary_emb(x, tables, sequence_dim=axis), moved((x, tables))
    with vg.default_device().profile() as profile:
        found = served(*given, sequence_dim=axis)
    assert len(profile.events) == 2
    assert_close(found, expected)
    assert torch.equal(served(x, tables, sequence_dim=axis), expected)
    adjusted = diffusers.utils.torch_utils.maybe_adjust_dtype_for_device
    assert [adjusted(torch.float64, torch.device(each)) for each in ("vk", "cpu")] == [torch.float32, torch.float64]


@pytest.mark.parametrize("activation", ["geglu", "gelu-approximate"])
def test_its_feed_forward_layer_is_fused_only_as_it_was_written(activation):
    layer, x = (
        diffusers.models.attention.FeedForward(16, activation_fn=activation).requires_grad_(False),
        torch.randn(5, 16),
    )
    expected, given = layer(x), moved(x)
    layer.to("vk")
    with vg.default_device().profile() as profile:
        found = layer(given)
    assert_close(found, expected)
    assert sum(each.kernel.startswith("chain") for each in profile.events) == 1
    layer.net[0].proj.register_forward_hook(lambda *call: call[2] * 0)
    assert_close(layer(given), layer.net[2].bias.expand(5, 16))
