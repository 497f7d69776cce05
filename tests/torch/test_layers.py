"""transformers' layers take a fused operator on "vk", and are left as they were made anywhere else."""

import copy
import functools
import gc
import io
import pickle
import subprocess
import sys
import textwrap
import weakref
from unittest import mock

import pytest
import torch
import transformers
from torch.func import functional_call
from transformers.models.llama import modeling_llama as llama

from tests.support.beside_cpu import assert_close, assert_like_cpu, learnable, moved, with_gradients
from tests.support.checkpoints import random_ids, random_model
from tests.support.paths import ROOT
from vkgemm.torch._eager.library_code import is_library_code
from vkgemm.torch._eager.spellings import spelling_of
from vkgemm.torch._fused import operator


@pytest.fixture
def fused(monkeypatch):
    """The names of the fused operators that are called, with a dispatch cache that hides none."""
    names, call = [], operator.FusedOperator.__call__
    monkeypatch.setattr("vkgemm.torch._dispatch.dispatch_cache._remember", lambda *_: None)
    monkeypatch.setattr("vkgemm.torch._dispatch.dispatch_cache._entries", {})
    monkeypatch.setattr(
        operator.FusedOperator, "__call__", lambda op, *args: names.append((op.op.name(), len(args))) or call(op, *args)
    )
    return names


GATED = ("vkgemm::linear", 6)  # a product with its gate


def test_a_model_on_the_cpu_is_as_its_library_made_it():
    script = """
        import torch, transformers
        from transformers.generation import utils
        from transformers.models.llama import modeling_llama as llama

        def state():
            config = transformers.LlamaConfig(vocab_size=32, hidden_size=64, intermediate_size=32, num_hidden_layers=1)
            model = transformers.LlamaForCausalLM(config).half().float()
            modules = [*model.modules(), *model.model.layers[0].self_attn._kernel_funcs.values()]
            return [(type(each).forward, sorted(vars(each))) for each in modules], utils.DeferredStopCheck

        before = state()
        import vkgemm.transformers
        assert state() == before
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr


def moved_whole(cpu, folder):
    return copy.deepcopy(cpu).to("vk")


def loaded_there(cpu, folder):
    cpu.save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="vk", use_kernels=False)


def built_there(cpu, folder):
    with torch.device("vk"):
        model = transformers.AutoModelForCausalLM.from_config(cpu.config).eval()
    model.load_state_dict(cpu.state_dict())
    return model


def copied_there(cpu, folder):
    return copy.deepcopy(moved_whole(cpu, folder))


@torch.no_grad()
@pytest.mark.parametrize("bring", [moved_whole, loaded_there, built_there, copied_there])
def test_a_model_takes_the_fused_operators_however_it_came_and_drops_them_as_it_leaves(tmp_path, fused, bring):
    cpu, ids = random_model(num_hidden_layers=1), random_ids(1, 3)
    model = bring(cpu, tmp_path)
    assert_close(model(ids.to("vk")).logits, cpu(ids).logits, rtol=1e-3, atol=1e-4)
    assert [fused.count(each) for each in (("vkgemm::rms_norm", 3), ("vkgemm::rope", 4), GATED)] == [3, 2, 1]
    assert [sorted(vars(each)) for each in model.cpu().model.layers.modules()] == [
        sorted(vars(each)) for each in cpu.model.layers.modules()
    ]
    fused.clear()
    assert_close(model(ids).logits, cpu(ids).logits)
    assert fused == []


def test_a_layer_on_the_device_is_freed_at_once_and_saved_without_vkgemm():
    layer, saved = random_model(num_hidden_layers=1).model.layers[0].to("vk"), io.BytesIO()
    torch.save(layer, saved)
    assert b"vkgemm" not in saved.getvalue()
    assert b"vkgemm" not in pickle.dumps(torch.load(io.BytesIO(saved.getvalue()), "cpu", weights_only=False))
    weight = weakref.ref(layer.mlp.up_proj.weight)
    gc.collect()
    gc.disable()
    try:
        del layer
        assert weight() is None
    finally:
        gc.enable()


def test_a_norm_and_rope_are_one_dispatch_each_and_have_true_derivatives(device):
    cpu = llama.LlamaRMSNorm(8), llama.LlamaAttention(llama.LlamaConfig(hidden_size=32), 0)
    parts = {"cpu": cpu, "vk": [copy.deepcopy(each).to("vk") for each in cpu]}

    def steps(q, k, weight, cos, sin):
        norm, attention = parts[q.device.type]
        return attention._kernel_funcs["rotary_pos_emb"](functional_call(norm, {"weight": weight}, q), k, cos, sin)

    def loss(*args):
        return torch.cat(steps(*args), 1).sin()

    def penalty(q, *others):
        return torch.autograd.grad(loss(q, *others).sum(), q, create_graph=True)[0]

    args = (learnable(2, 4, 3, 8), learnable(2, 2, 3, 8), learnable(8), *torch.randn(2, 1, 3, 8))
    for function in (loss, penalty):
        assert_like_cpu(with_gradients(function), *args)
    ours = moved(args)
    steps(*ours)
    with device.profile() as profile:
        steps(*ours)
    assert len(profile.events) == 3


def gated_layer(kind=llama.LlamaMLP, **options):
    return kind(llama.LlamaConfig(hidden_size=32, intermediate_size=16, **options))


def hooked(layer):
    layer.up_proj.register_forward_hook(lambda module, x, y: y + 1)


def hooked_whole(layer):
    layer.register_forward_hook(lambda module, x, y: y + 1)


def with_own_forward(layer):
    layer.down_proj.forward = lambda x: x[..., :2]


def with_another_activation(layer):
    layer.act_fn = torch.nn.Tanh()


def with_an_adapter(layer):
    layer.gate_proj = torch.nn.Sequential(layer.gate_proj, torch.nn.Tanh())


@torch.no_grad()
@pytest.mark.parametrize(
    "change", [None, hooked, hooked_whole, with_own_forward, with_another_activation, with_an_adapter]
)
def test_a_gated_layer_is_one_call_unless_a_part_of_it_is_changed(fused, change):
    cpu, x = gated_layer(mlp_bias=True), torch.randn(2, 1, 32)
    ours = copy.deepcopy(cpu).to("vk")
    for each in (cpu, ours) if change else ():
        change(each)
    assert_close(ours(x.to("vk")), cpu(x))
    assert (GATED in fused) == (change is None)


@torch.no_grad()
@pytest.mark.parametrize("kind", [llama.LlamaMLP, llama.LlamaRMSNorm, torch.nn.Linear])
def test_a_class_that_is_patched_later_has_its_way(kind):
    cpu, x = torch.nn.Sequential(llama.LlamaRMSNorm(32), gated_layer()), torch.randn(2, 32)
    ours, forward = copy.deepcopy(cpu).to("vk"), kind.forward
    ours(x.to("vk"))
    with mock.patch.object(kind, "forward", lambda layer, x: forward(layer, x) + 1):
        assert_close(ours(x.to("vk")), cpu(x))


def test_a_layer_that_does_more_than_gate_is_left_alone():
    kinds = llama.LlamaMLP, transformers.models.gemma3n.modeling_gemma3n.Gemma3nTextMLP
    assert [spelling_of(kind) for kind in kinds] == ["feed_forward", None]
    source = "def forward(self, x): return self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x) * 2)"
    exec(source, scope := {"__name__": llama.__name__})
    assert not spelling_of(type("Layer", (), {"forward": scope["forward"]}))


def test_a_users_function_is_known_through_any_wrapping():
    silu = torch.nn.functional.silu
    ours = functools.wraps(silu)(lambda x: x)
    theirs = silu, torch.no_grad()(silu), torch.sin, functools.partial(silu), 2.0
    users = ours, torch.no_grad()(ours), functools.partial(ours), mock.Mock()
    assert [is_library_code(each) for each in (*theirs, *users)] == [True] * 5 + [False] * 4
