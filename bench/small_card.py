"""Makes 1024² pictures with random SDXL and Flux weights on a card held to 8 GB: `python -m bench.small_card`."""

import argparse
import gc
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import diffusers
import gguf
import torch
import transformers
from tokenizers import Tokenizer, models
from torch.nn import Module

import vkgemm as vg
import vkgemm.torch
from bench.image_models import Architecture, sdxl_unet, vae
from bench.torch_models import seconds_of
from vkgemm._engine import device as devices
from vkgemm._weights.samples import random_weights
from vkgemm.diffusers import load

FORMAT_VERSION = 1
LIMITS = {"max_memory": 8 * 10**9, "max_allocation_size": 2 << 30}
STEPS = 4
GGUF_NAME = "transformer-Q4_K.gguf"


def _built(make: Callable[[], Module]) -> Module:
    return Architecture(make, {}, dtype=torch.bfloat16).built("cpu")


def _tokenizer() -> transformers.PreTrainedTokenizerBase:
    words = Tokenizer(models.WordLevel({"<pad>": 0, "<unk>": 1}, "<unk>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, model_max_length=77, pad_token="<pad>")


def _clip(kind: type[transformers.PreTrainedModel], width: int, layers: int) -> Module:
    sizes = {"intermediate_size": 4 * width, "num_attention_heads": width // 64, "projection_dim": width}
    sizes |= {"hidden_size": width, "num_hidden_layers": layers}
    return _built(lambda: kind(transformers.CLIPTextConfig.from_dict(sizes)))


def write_sdxl(folder: Path) -> None:
    added = {
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": 2816,
    }
    encoders = _clip(transformers.CLIPTextModel, 768, 12), _clip(transformers.CLIPTextModelWithProjection, 1280, 32)
    unet, scheduler = _built(lambda: sdxl_unet(sample_size=128, **added)), diffusers.EulerDiscreteScheduler()
    diffusers.StableDiffusionXLPipeline(
        _built(vae), *encoders, _tokenizer(), _tokenizer(), unet, scheduler
    ).save_pretrained(folder)


def write_flux(folder: Path) -> None:
    """Its transformer is a GGUF file, and has no dense copy."""
    sizes = {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64, "feed_forward_proj": "gated-gelu"}
    t5 = _built(lambda: transformers.T5EncoderModel(transformers.T5Config.from_dict(sizes)))
    encoders = _clip(transformers.CLIPTextModel, 768, 12), _tokenizer(), t5, _tokenizer()
    decoder = _built(lambda: vae(latent_channels=16, shift_factor=0.1))
    diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), decoder, *encoders, None).save_pretrained(
        folder
    )
    with torch.device("meta"):
        transformer = diffusers.FluxTransformer2DModel()
    transformer.save_config(folder / "transformer")
    index = json.loads((folder / "model_index.json").read_bytes())
    (folder / "model_index.json").write_text(
        json.dumps(index | {"transformer": ["diffusers", type(transformer).__name__]})
    )
    writer, made = gguf.GGUFWriter(folder / GGUF_NAME, "flux"), {}
    for name, like in transformer.state_dict().items():
        shape = tuple(like.shape)
        if shape not in made:
            format = "Q4_K" if like.ndim == 2 and shape[1] % 256 == 0 else "F32"
            made[shape] = random_weights(format, shape, size=shape[-1] ** -0.5)
        if isinstance(weights := made[shape], vg.Quantized):
            writer.add_tensor(name, weights.blocks.reshape(shape[0], -1), raw_dtype=gguf.GGMLQuantizationType.Q4_K)
        else:
            writer.add_tensor(name, weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


WRITERS = {"sdxl": write_sdxl, "flux": write_flux}


def picture_call(name: str, folder: Path) -> Callable[[], None]:
    """Writes the pipeline if the folder lacks it, and loads it."""
    if not (folder / "whole").exists():
        WRITERS[name](folder)
        (folder / "whole").touch()
    pipeline = load(folder, transformer=GGUF_NAME, format="Q4_K") if name == "flux" else load(folder)
    pipeline.set_progress_bar_config(disable=True)

    def call() -> None:
        (picture,) = pipeline(
            "a lighthouse", height=1024, width=1024, num_inference_steps=STEPS, output_type="pt"
        ).images
        if picture.shape != (3, 1024, 1024) or not picture.isfinite().all():
            raise RuntimeError(f"{name} gave no picture")

    return call


def measure(call: Callable[[], None]) -> dict[str, float]:
    vk = torch.get_device_module("vk")
    vk.reset_peak_memory_stats()
    return {"seconds": round(seconds_of(call, vk), 1), "peak_gb": round(vk.max_memory_allocated() / 1e9, 2)}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.small_card", description=__doc__)
    parser.add_argument("folder", type=Path, help="for the pipelines' files, which take 24 GB")
    parser.add_argument("--out", type=Path, metavar="FILE.json")
    options, rows = parser.parse_args(argv), []
    device = devices._default = vg.Device(limits=LIMITS)
    for name in WRITERS:
        call = picture_call(name, options.folder / name)
        call()
        rows.append({"name": name, **measure(call)})
        print(rows[-1], flush=True)
        del call
        gc.collect()
    if options.out:
        header = {"format_version": FORMAT_VERSION, "device": device.caps.name, "limits": LIMITS, "steps": STEPS}
        options.out.write_text(json.dumps(header | {"rows": rows}, indent=1) + "\n")
    return int(bool(vkgemm.torch.fallbacks()))


if __name__ == "__main__":
    sys.exit(main())
