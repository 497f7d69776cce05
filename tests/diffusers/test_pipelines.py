import copy
import functools
import gc

import diffusers
import gguf
import numpy as np
import peft
import pytest
import torch

import vkgemm as vg
import vkgemm.torch
from tests.diffusers.pipelines import FAMILIES, picture, write_gguf
from vkgemm.diffusers import load
from vkgemm.torch._quantization.tensor import QuantizedTensor

FLOAT32 = {"dtype": torch.float32}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def saved(family):
        torch.manual_seed(0)
        FAMILIES[family]().save_pretrained(folder := tmp_path_factory.mktemp(family))
        return folder

    return saved


def on_cpu(folder, **options):
    return diffusers.DiffusionPipeline.from_pretrained(folder, **options)


def assert_alike(found, expected, bound):
    assert expected.std() > 0.02, "a flat picture would prove nothing"
    assert (found - expected).norm() < bound * (expected - expected.mean()).norm()


def quantized(module):
    return {name for name, each in module.named_parameters() if isinstance(each, QuantizedTensor)}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_pipeline_gives_the_cpus_picture_with_no_step_on_the_cpu(folder_of, family):
    pipeline = load(folder_of(family), **FLOAT32)
    assert pipeline.device.type == "vk"
    assert_alike(picture(pipeline, family), picture(on_cpu(folder_of(family)), family), 1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_so_it_does_in_bfloat16_which_is_the_default(folder_of, family):
    pipeline, reference = load(folder_of(family)), on_cpu(folder_of(family), dtype=torch.bfloat16)
    assert pipeline.vae.dtype == torch.bfloat16
    assert_alike(picture(pipeline, family), picture(reference, family), 0.1)


def test_a_format_encodes_the_blocks_and_the_text_encoders(folder_of):
    pipeline, reference = load(folder_of("flux"), format="Q8_0", **FLOAT32), on_cpu(folder_of("flux"))
    assert "transformer_blocks.0.attn.to_q.weight" in quantized(pipeline.transformer)
    assert all("transformer_blocks" in name for name in quantized(pipeline.transformer))
    assert quantized(pipeline.text_encoder)
    assert quantized(pipeline.text_encoder_2)
    assert not quantized(pipeline.vae)
    for key in ("transformer", "text_encoder", "text_encoder_2"):
        decoded = {name: each.cpu() for name, each in getattr(pipeline, key).state_dict().items()}
        getattr(reference, key).load_state_dict(decoded)
    assert_alike(picture(pipeline, "flux"), picture(reference, "flux"), 1e-2)


def test_a_gguf_files_blocks_reach_the_kernels(folder_of, tmp_path):
    reference = on_cpu(folder_of("sdxl"))
    decoded = write_gguf(
        tmp_path / "a.gguf", reference.unet.state_dict(), flattened=["mid_block.resnets.0.conv1.weight"]
    )
    reference.unet.load_state_dict(decoded)
    pipeline = load(folder_of("sdxl"), transformer=tmp_path / "a.gguf", **FLOAT32)
    with vg.default_device().profile() as profile:
        found = picture(pipeline, "sdxl")
    kernels = {event.kernel.partition(".")[0] for event in profile.events if "q8_0" in event.kernel}
    assert kernels
    assert "unpack" not in kernels
    assert_alike(found, picture(reference, "sdxl"), 1e-2)


def test_a_gguf_file_may_have_its_makers_names_and_joined_projections(folder_of, tmp_path):
    reference = on_cpu(folder_of("z_image"))
    tensors = reference.transformer.state_dict()
    for prefix in [name.removesuffix("to_q.weight") for name in tensors if name.endswith("to_q.weight")]:
        tensors[f"{prefix}qkv.weight"] = torch.cat([tensors.pop(f"{prefix}to_{each}.weight") for each in "qkv"])
    makers = {"all_final_layer.2-1": "final_layer", "all_x_embedder.2-1": "x_embedder", "to_out.0": "out"}
    makers |= {"norm_q": "q_norm", "norm_k": "k_norm"}

    def rename(name):
        return functools.reduce(lambda text, pair: text.replace(*pair), makers.items(), name)

    decoded = write_gguf(tmp_path / "a.gguf", tensors, rename)
    for prefix in [name.removesuffix("qkv.weight") for name in decoded if name.endswith("qkv.weight")]:
        parts = decoded.pop(f"{prefix}qkv.weight").chunk(3)
        decoded |= {f"{prefix}to_{each}.weight": part for each, part in zip("qkv", parts, strict=True)}
    pipeline = load(folder_of("z_image"), transformer=str(tmp_path / "a.gguf"), **FLOAT32)
    assert "layers.0.attention.to_k.weight" in quantized(pipeline.transformer)
    for name, found in pipeline.transformer.state_dict().items():
        torch.testing.assert_close(found.cpu(), decoded[name], rtol=1e-6, atol=0)


def test_parts_that_do_not_all_fit_take_turns_and_stay_quantized(folder_of):
    expected = picture(load(folder_of("flux"), format="Q8_0", **FLOAT32), "flux")
    gc.collect()
    before = torch.vk.memory_allocated()
    pipeline = load(folder_of("flux"), format="Q8_0", max_memory="10MB", **FLOAT32)
    names, places = quantized(pipeline.transformer), []
    parts = pipeline.text_encoder, pipeline.text_encoder_2, pipeline.transformer, pipeline.vae
    pipeline.transformer.proj_out.register_forward_hook(lambda *_: places.append([each.device.type for each in parts]))
    for _ in range(2):
        assert_alike(picture(pipeline, "flux"), expected, 1e-2)
        assert {each.device.type for each in parts} == {"cpu"}
        assert quantized(pipeline.transformer) == names != set()
    assert places == [["cpu", "cpu", "vk", "cpu"]] * 4
    gc.collect()
    assert torch.vk.memory_allocated() - before < 50_000


def test_diffusers_own_offloading_finds_the_device_and_keeps_the_blocks(folder_of):
    pipeline = load(folder_of("sd15"), format="Q8_0", **FLOAT32)
    expected, names = picture(pipeline, "sd15"), quantized(pipeline.unet)
    pipeline.enable_model_cpu_offload()
    assert_alike(picture(pipeline, "sd15"), expected, 1e-2)
    assert quantized(pipeline.unet) == names != set()


@pytest.mark.parametrize("max_memory", [None, "10MB"])
def test_a_lora_file_loads_onto_quantized_weights(folder_of, tmp_path, max_memory):
    reference = on_cpu(folder_of("flux"))
    plain, trained = picture(reference, "flux"), copy.deepcopy(reference.transformer)
    trained.add_adapter(peft.LoraConfig(r=4, target_modules=["to_v", "proj_mlp"], init_lora_weights=False))
    layers = {name: 4 * each for name, each in peft.get_peft_model_state_dict(trained).items()}
    reference.save_lora_weights(tmp_path, transformer_lora_layers=layers)
    pipeline = load(folder_of("flux"), format="Q8_0", max_memory=max_memory, **FLOAT32)
    for each in (reference, pipeline):
        each.load_lora_weights(tmp_path / "pytorch_lora_weights.safetensors")
    expected = picture(reference, "flux")
    assert (picture(pipeline, "flux") - expected).norm() < 0.2 * (plain - expected).norm()
    pipeline.fuse_lora()
    pipeline.unfuse_lora()
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    assert (picture(pipeline, "flux") - expected).norm() < 0.2 * (plain - expected).norm()


def test_diffusers_own_gguf_layers_decode_on_the_device(folder_of):
    reference = on_cpu(folder_of("flux")).transformer
    weights = reference.transformer_blocks[0].attn.to_q.weight.detach().numpy()
    blocks = gguf.quantize(weights, gguf.GGMLQuantizationType.Q5_0)
    utils = diffusers.quantizers.gguf.utils
    stored = utils.GGUFParameter(torch.from_numpy(blocks).to("vk"), quant_type=gguf.GGMLQuantizationType.Q5_0)
    found = utils.dequantize_gguf_tensor(stored).cpu().float().numpy()
    np.testing.assert_allclose(found, gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q5_0), rtol=2e-3)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda tensors: tensors.pop("proj_out.bias"), "it lacks proj_out.bias"),
        (lambda tensors: tensors.update(spare=torch.ones(3)), "the model has no 'spare'"),
        (lambda tensors: tensors.update({"proj_out.weight": torch.ones(16, 64)}), r"proj_out.weight is \(16, 64\)"),
        (lambda tensors: (tensors.clear(), tensors.update(other=torch.ones(3))), "is no FluxTransformer2DModel"),
    ],
)
def test_a_file_for_another_model_is_refused_before_any_upload(folder_of, tmp_path, change, complaint):
    change(tensors := on_cpu(folder_of("flux")).transformer.state_dict())
    write_gguf(tmp_path / "a.gguf", tensors)
    with vg.default_device().profile() as profile, pytest.raises((ValueError, vg.UnsupportedError), match=complaint):
        load(folder_of("flux"), transformer=tmp_path / "a.gguf")
    assert not profile.events


@pytest.mark.parametrize(
    ("options", "error", "complaint"),
    [
        ({"format": "Q9"}, ValueError, "format must be one of"),
        ({"dtype": torch.float64}, ValueError, "dtype must be"),
        ({"max_memory": "lots"}, ValueError, "max_memory takes sizes"),
        ({"max_memory": {0: "8GB"}}, ValueError, "one size"),
        ({"max_memory": "1KB"}, torch.OutOfMemoryError, "the transformer takes"),
        ({"device_map": "auto"}, TypeError, "device_map is no option"),
        ({"transformer": "absent.gguf"}, FileNotFoundError, "no file 'absent.gguf'"),
        ({"transformer": "model_index.json"}, ValueError, "GGUF"),
    ],
)
def test_a_wrong_argument_is_named(folder_of, options, error, complaint):
    with pytest.raises(error, match=complaint):
        load(folder_of("flux"), **options)
