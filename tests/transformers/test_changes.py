"""A recorded step is used only while it equals the model's own `forward`. The same change on the CPU is the oracle."""

import contextlib
import copy
import functools
import gc
import weakref
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers
from torch.nn.modules.module import register_module_forward_hook
from torch.overrides import TorchFunctionMode
from transformers.models.llama import modeling_llama as llama

import vkgemm as vg
from tests.support.checkpoints import assert_same_logits, random_ids, random_model, write_folder
from vkgemm.transformers import load

pytestmark = pytest.mark.filterwarnings("ignore:The PEFT config")
STRENGTH = [2.0]  # a Python value that a user's code reads


@pytest.fixture(autouse=True)
def without_gradients():
    STRENGTH[0] = 2.0
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("llama"), random_model(num_hidden_layers=1))


class Pair:
    """A loaded model and the CPU's, each part of the way through one sequence, with its step captured."""

    def __init__(self, folder, prepare=lambda model: model):
        models = load(folder, dtype=torch.float32)[0], random_model(num_hidden_layers=1)
        self.models, self.caches, self.ids = (
            [prepare(each) for each in models],
            [None, None],
            iter(random_ids(99, 1, 1)),
        )
        self.steps(4)

    def steps(self, count=3):
        """Checks them, and says whether the last was a replay."""
        for ids in (next(self.ids) for _ in range(count)):
            with mock.patch.object(vg.Graph, "replay", autospec=True, side_effect=vg.Graph.replay) as replay:
                outputs = [m(ids.to(m.device), cache=cache) for m, cache in zip(self.models, self.caches, strict=True)]
            self.caches = [each.cache for each in outputs]
            assert_same_logits(outputs[0].logits, outputs[1].logits)
        return replay.called


def first_layer(model):
    return model.model.layers[0]


def new_data(model):
    model.model.norm.weight.data = model.model.norm.weight * 2


def new_parameter(model):
    first_layer(model).mlp.up_proj.weight = torch.nn.Parameter(-first_layer(model).mlp.up_proj.weight)


def transposed_data(model):
    weight = first_layer(model).self_attn.o_proj.weight
    weight.data = weight.data.t()


def shortened_data(model):
    mlp = first_layer(model).mlp
    for weight in (mlp.gate_proj.weight, mlp.up_proj.weight):
        weight.data = weight.data[:32]
    mlp.down_proj.weight.data = mlp.down_proj.weight.data[:, :32]


def written_in_place(model):
    first_layer(model).mlp.gate_proj.weight.neg_()


def new_number(model):
    first_layer(model).self_attn.scaling = 1.0


def new_module(model):
    first_layer(model).mlp.act_fn = torch.nn.Tanh().eval()


def new_buffer(model):
    model.model.rotary_emb.inv_freq = model.model.rotary_emb.inv_freq * 9


@pytest.mark.parametrize(
    "change",
    [new_data, transposed_data, shortened_data, written_in_place]
    + [pytest.param(each, marks=pytest.mark.thorough) for each in (new_parameter, new_number, new_module, new_buffer)],
)
def test_a_change_is_noticed_at_the_next_step_and_recorded_again(folder, change):
    pair = Pair(folder)
    assert pair.steps(1)
    for model in pair.models:
        change(model)
    assert pair.steps()


def test_a_number_in_a_tensor_on_the_host_is_followed(folder):
    def prepare(model):
        first_layer(model).input_layernorm.variance_epsilon = torch.tensor(0.01)
        return model

    pair = Pair(folder, prepare)
    for model in pair.models:
        first_layer(model).input_layernorm.variance_epsilon.fill_(3)
    assert pair.steps()


@pytest.mark.thorough
@pytest.mark.parametrize("array", [torch.tensor, np.array])
def test_an_array_may_take_a_numbers_place(folder, array):
    pair = Pair(folder)
    first_layer(pair.models[0]).hidden_size = array([1.0, 2.0])
    assert pair.steps()


@pytest.mark.thorough
def test_adapters_are_switched_between_steps(folder):
    def prepare(model):
        torch.manual_seed(1)
        model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, lora_alpha=32))
        model.add_adapter("other", peft.LoraConfig(init_lora_weights=False, lora_alpha=64))
        return model.eval()

    pair = Pair(folder, prepare)
    assert pair.steps(1)
    for model in pair.models:
        model.set_adapter("other")
    assert pair.steps()
    with pair.models[0].disable_adapter(), pair.models[1].disable_adapter():
        assert pair.steps()
    pair.steps(1)
    for model in pair.models:
        model.model.model.layers[0].self_attn.v_proj.scaling["other"] = -1.0
    assert pair.steps()


def scaled(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        return function(*args, **kwargs) * STRENGTH[0]

    return call


def scale_output(module, args, y):
    return y * STRENGTH[0] if isinstance(module, llama.LlamaMLP) else None


class Scaling(torch.nn.Module):
    def forward(self, x):
        return x * STRENGTH[0]


class ScaledSilu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (scaled(function) if function is torch.nn.functional.silu else function)(*args, **kwargs or {})


def on_each(change):
    return lambda models: [change(first_layer(each)) for each in models]


def patched(owner, name):
    return lambda models: [mock.patch.object(owner, name, scaled(getattr(owner, name)))]


UNKNOWABLE = {
    "a hook": on_each(lambda layer: layer.mlp.register_forward_hook(scale_output)),
    "a global hook": lambda models: [register_module_forward_hook(scale_output)],
    "an instance's forward": on_each(lambda layer: mock.patch.object(layer.mlp, "forward", scaled(layer.mlp.forward))),
    "a class's forward": patched(llama.LlamaMLP, "forward"),
    "a base class's forward": patched(torch.nn.Linear, "forward"),
    "a function of PyTorch's": patched(torch.nn.functional, "silu"),
    "a helper of the model's": patched(llama, "rotate_half"),
    "a user's module": on_each(lambda layer: mock.patch.dict(layer.mlp._modules, act_fn=Scaling().eval())),
    "a function mode": lambda models: [ScaledSilu()],
}


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[pytest.mark.thorough] * (place > 3)) for place, each in enumerate(UNKNOWABLE)]
)
def test_code_that_may_read_anything_runs_at_every_step_until_it_is_gone(folder, name):
    pair = Pair(folder)
    with contextlib.ExitStack() as stack:
        for each in UNKNOWABLE[name](pair.models):
            stack.enter_context(each)
        for STRENGTH[0] in (2.0, 2.0, 2.0, -1.0):
            assert not pair.steps(1)
    pair.caches = [None, None]
    assert pair.steps(4)


def test_a_wrapper_that_collects_activations_sees_every_call(folder):
    model, seen = load(folder)[0], []
    mlp = first_layer(model).mlp
    mlp.forward = lambda x: seen.append(x) or llama.LlamaMLP.forward(mlp, x)
    for _ in range(3):
        model(random_ids(1, 4).to("vk"))
    assert len(seen) == 3


def test_frozen_weights_that_change_places_are_noticed(folder):
    model, ids = load(folder, format="Q8_0")[0], random_ids(1, 4).to("vk")
    for _ in range(3):
        before = model(ids).logits
    mlp = first_layer(model).mlp
    torch.utils.swap_tensors(mlp.gate_proj.weight, mlp.up_proj.weight)  # as `Module.to` does
    assert_same_logits(model(ids).logits, model(ids, use_cache=False).logits)
    assert not torch.allclose(model(ids).logits, before, atol=0.1)


@pytest.mark.thorough
def test_batches_follow_a_hook_on_the_head_that_comes_between_requests(folder):
    model, cpu, prompt = load(folder)[0], random_model(num_hidden_layers=1), [5, 6, 7]
    generation = transformers.GenerationConfig(max_new_tokens=5, eos_token_id=-1)
    config = transformers.ContinuousBatchingConfig(page_size=16, max_batch_tokens=4, num_blocks=8)
    with model.continuous_batching_context_manager(
        generation, continuous_batching_config=config, warmup=False
    ) as manager:
        for hook in (None, lambda module, args, y: -y):
            for each in (model, cpu) if hook else ():
                each.lm_head.register_forward_hook(hook)
            manager.add_request(prompt)
            expected = cpu.generate(torch.tensor([prompt]), copy.deepcopy(generation))[0, 3:].tolist()
            assert manager.get_result(timeout=200).generated_tokens == expected


def test_a_model_that_has_run_is_freed_with_no_collection(folder):
    pair = Pair(folder)
    weight = weakref.ref(first_layer(pair.models[0]).mlp.up_proj.weight)
    gc.collect()
    gc.disable()
    try:
        del pair
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("by", ["streamer", "hook"])
def test_a_change_in_the_middle_of_generate_is_noticed(folder, by):
    model, cpu, calls = load(folder, dtype=torch.float32)[0], random_model(num_hidden_layers=1), []

    def change(*_):
        calls.append(None)
        if len(calls) == 3:
            model.model.layers[0].mlp.act_fn = cpu.model.layers[0].mlp.act_fn = torch.nn.Tanh().eval()

    options = {"streamer": mock.Mock(put=change)} if by == "streamer" else {}
    if by == "hook":
        model.lm_head.register_forward_hook(change)
    options |= {"max_new_tokens": 6, "eos_token_id": -1, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(random_ids(1, 1).to("vk"), **options)
    # With one layer, the keys and values do not depend on the change.
    assert_same_logits(output.logits[-1], cpu(output.sequences[:, :-1].cpu()).logits[:, -1])
