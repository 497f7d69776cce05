"""What we assume of diffusers' insides."""

import copy
import cProfile
import pstats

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


def _hooked(layer, patch):
    layer.to_v.register_forward_hook(lambda *call: call[2] * 2)


def _with_other_attention(layer, patch):
    patch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda q, *_, **__: q)


def _with_other_processor(layer, patch):
    patch.setattr(type(layer.processor), "__call__", lambda self, layer, x, **_: -x)


@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({}, None),
        ({"bias": True, "out_bias": False}, None),
        ({"qk_norm": "layer_norm"}, None),
        ({"norm_num_groups": 2, "residual_connection": True}, None),
        ({"cross_attention_norm": "layer_norm"}, None),
        ({"rescale_output_factor": 2}, None),
        ({}, _hooked),
        ({}, _with_other_attention),
        ({}, _with_other_processor),
    ],
)
@torch.no_grad()
def test_its_attention_layer_gives_what_its_own_steps_give(options, change, monkeypatch):
    layer = diffusers.models.attention_processor.Attention(16, heads=2, dim_head=8, **options)
    ours, x, context = copy.deepcopy(layer).to("vk"), torch.randn(2, 5, 16), torch.randn(2, 3, 16)
    ours(moved(x))
    for each in (layer, ours) if change else ():
        change(each, monkeypatch)
    mask = torch.tensor([0, -1e4, 0]).repeat(2, 1, 1)
    for given in ({}, {"encoder_hidden_states": context}, {"encoder_hidden_states": context, "attention_mask": mask}):
        for scale in (1, 2):  # the second call is a cached one
            found = ours(moved(scale * x), **{name: moved(each) for name, each in given.items()})
            assert_close(found, layer(scale * x, **given))


@torch.no_grad()
def test_a_plain_attention_layer_skips_its_processor():
    layer = diffusers.models.attention_processor.Attention(16, heads=2, dim_head=8).to("vk")
    with cProfile.Profile() as profile:
        layer(moved(torch.randn(2, 5, 16)), encoder_hidden_states=None, attention_mask=None)
    assert not [file for file, *_ in pstats.Stats(profile).stats if file.endswith("attention_processor.py")]
