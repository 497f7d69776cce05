"""What `vkgemm.torch._compat` assumes of PyTorch. A new version must pass these before pyproject.toml admits it."""

import ast
import inspect
import pickle

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from tests.support.paths import ROOT
from vkgemm.torch import _compat


def test_only_compat_reads_private_attributes_of_other_objects():
    """import-linter sees imports, and this sees the rest: `torch._C`, `module._modules` or `array._buffer`."""
    of_named_tuples, found = {"_replace", "_asdict", "_fields"}, []
    for path in (each for name in ("torch", "transformers") for each in (ROOT / "vkgemm" / name).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())) if "_compat" not in path.parts else ():
            is_private = isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__")
            if (
                is_private
                and getattr(node.value, "id", None) not in ("self", "cls")
                and node.attr not in of_named_tuples
            ):
                found.append(f"{path.name}:{node.lineno} {node.attr}")
    assert found == []


def test_a_patch_of_a_name_that_has_gone_is_an_error():
    with pytest.raises(AttributeError):
        _compat.patch(torch, "no_such_name", None)


def test_the_backend_is_claimed_and_its_patches_are_reached():
    x = torch.ones(1 << 18, device="vk")
    assert torch.accelerator.current_accelerator().type == "vk"
    assert torch.accelerator.memory_allocated() == torch.vk.memory_allocated() >= x.nbytes
    assert repr(x[:2] / 3) == "tensor([0.3333, 0.3333], device='vk:0')"
    assert torch.UntypedStorage(8, device="vk").new().device.type == "vk"
    assert '"_initialized"' in inspect.getsource(torch.utils.checkpoint)


def test_a_tensor_can_be_made_over_a_made_up_address_and_its_storage_keeps_notes():
    storage = _compat.storage_at(1 << 50, 8, 0)
    vars(storage)["note"] = 1
    set_storage = _compat.without_data(_compat.operator("set_.source_Storage_storage_offset"))
    x = set_storage(_compat.blank_tensor(torch.int32, 0), storage, 1, (1,), (1,))
    del storage
    assert (x.device.type, x.data_ptr(), vars(x.untyped_storage())) == ("vk", (1 << 50) + 4, {"note": 1})
    wrapper = _compat.Wrapper.like(torch.ones(2, 3).T, x.device)
    assert (wrapper.stride(), _compat.is_dense(wrapper), _compat.is_dense(x)) == ((1, 3), False, True)


def test_operators_have_their_schemas_composites_and_decompositions():
    x, add = torch.eye(2), _compat.operator("add.Tensor")
    assert _compat.schema_of(add).overload_name == "Tensor"
    assert torch.equal(_compat.composite(_compat.operator("linear"))(x, x + 1), x + 1)
    assert torch.equal(_compat.decomposition_of(add)(x, x), x * 2)
    assert _compat.operator("mm") in set(_compat.backend_operators(lambda _: False))
    assert _compat.operator("_native_batch_norm_legit_no_training") in _compat.core_decompositions()
    assert _compat.promoted_dtype(x.half(), torch.tensor(1.0), 2) == torch.float16


def test_each_mode_is_seen():
    def seen():
        checks = (_compat.has_modes, _compat.has_function_modes, _compat.is_transformed, _compat.is_in_backward)
        return [bool(check()) for check in checks]

    with torch.device("cpu"):
        assert seen() == [False] * 4
    with torch.utils.flop_counter.FlopCounterMode(display=False):
        assert seen()[0]
        with _compat.without_modes():
            assert not seen()[0]
    with TorchFunctionMode():
        assert seen()[1]
    with torch.autograd.forward_ad.dual_level():
        assert seen()[2]
    found, x = [], torch.ones(1, requires_grad=True)
    torch.vmap(lambda x: found.append(seen()[2]) or x)(x)
    x.register_hook(lambda _: found.append(seen()[3]))
    x.sum().backward()
    assert found == [True, True]
    with sdpa_kernel(SDPBackend.MATH):
        assert not _compat.allows_fused_attention()
    with torch.autocast("vk"), _compat.without_autocast():
        assert (torch.eye(2, device="vk") @ torch.eye(2, device="vk")).dtype == torch.float32


def test_a_modules_call_can_be_overridden_for_it_alone_and_not_for_its_pickle_or_the_compiler():
    layer, x = torch.nn.Sequential(torch.nn.Identity()), torch.ones(1)
    _compat.override_call(layer[0], lambda x: x + 1)
    assert (layer(x), _compat.call_in_full(layer[0], x), pickle.loads(pickle.dumps(layer))(x)) == (2, 1, 1)
    _compat.override_call(layer[0], None)
    layer.compile()
    assert (_compat.call_override(layer[0]), bool(_compat.call_override(layer))) == (None, True)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_every_kind_of_hook_is_seen(kind):
    layer = torch.nn.Linear(1, 1)
    assert [list(each) for each in _compat.tables_of(layer)] == [[], ["weight", "bias"], []]
    everywhere = getattr(torch.nn.modules.module, f"register_module_{kind}_hook")
    for register in (getattr(layer, f"register_{kind}_hook"), everywhere):
        with register(print):
            assert not _compat.is_bare(layer)
            assert any((*_compat.GLOBAL_FORWARD_HOOKS, *_compat.forward_hooks_of(layer))) == ("forward" in kind)
        assert _compat.is_bare(layer)


def test_a_split_graph_keeps_its_writes_in_order():
    def steps(x):
        before = x + 1
        x.mul_(2)  # whose result nothing reads
        return before, x + 1

    module = torch.fx.symbolic_trace(steps)
    runs = [[each] for each in module.graph.nodes if each.op.startswith("call")]
    split = _compat.split_graph(module, runs)
    assert len(list(split.children())) == 3
    assert [each.item() for each in split(torch.tensor(3))] == [4, 7]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_dynamo_tells_which_inputs_are_written(mode):
    def backend(graph, inputs):
        found.extend(inputs[place] for place in _compat.written_inputs(graph))
        return graph

    torch.compiler.reset()
    with mode():
        found, a, b = [], torch.ones(4).add_(1), torch.ones(3).add_(1)
        torch.compile(lambda a, b: b[1:].add_(a[:2]), backend=backend)(a, b)
    assert [each is b for each in found] == [True]


def test_transformers_marks_its_layers_and_asks_for_a_stop_check_as_we_expect():
    from transformers.generation import utils

    model = transformers.LlamaModel(
        transformers.LlamaConfig(vocab_size=32, hidden_size=64, intermediate_size=32, num_hidden_layers=1)
    )
    layer, source = model.layers[0], inspect.getsource(utils)
    marked = (model.norm, layer.mlp.act_fn, *_compat.kernel_functions_of(layer.self_attn))
    assert [_compat.kernel_name_of(each) for each in marked] == ["RMSNorm", "SiLU", "rotary_pos_emb"]
    assert "DeferredStopCheck(input_ids, stopping_criteria.max_length, cache, cache_is_returned, streamer)" in source
    assert "if DeferredStopCheck.is_supported(" in source
