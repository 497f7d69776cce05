"""A dozen architectures at their real sizes, with the inputs that they are timed on."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, cast

import diffusers
import torch
import transformers
from torch import Tensor
from torch.nn import Module

POOL_ELEMENTS = 1 << 27  # more than any one weight has


class Ids(NamedTuple):
    shape: tuple[int, ...]


class Architecture(NamedTuple):
    make: Callable[[], Module]
    inputs: Mapping[str, tuple[int, ...] | Ids]  # a shape stands for noise
    method: str = "forward"
    dtype: torch.dtype = torch.float16

    def built(self, device: str) -> Module:
        """With random weights that keep the activations near 1. PyTorch's own would take minutes."""
        with torch.device("meta"):
            model = self.make()
        model = Module.to(model, self.dtype).to_empty(device=device).eval()
        pool = torch.randn(POOL_ELEMENTS, dtype=self.dtype, device=device)
        for each in (*model.state_dict().values(), *model.buffers()) if device != "meta" else ():
            if each.ndim > 1 and each.is_floating_point():
                torch.mul(pool[: each.numel()].view(each.shape), each[0].numel() ** -0.5, out=each)
            else:
                each.fill_(0.3)
        return model

    def call_of(self, model: Module, device: str) -> Callable[[], object]:
        inputs = {name: self._input(each, device) for name, each in self.inputs.items()}
        method = cast(Callable[..., object], model if self.method == "forward" else getattr(model, self.method))
        return lambda: method(**inputs)

    def _input(self, shape: tuple[int, ...] | Ids, device: str) -> Tensor:
        if isinstance(shape, Ids):
            return torch.randint(100, shape.shape).to(device)
        return torch.randn(shape).to(device, self.dtype)


def sdxl_unet(**options: object) -> diffusers.UNet2DConditionModel:
    return diffusers.UNet2DConditionModel(
        block_out_channels=(320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        **options,
    )


def vae(**options: object) -> diffusers.AutoencoderKL:
    return diffusers.AutoencoderKL(
        block_out_channels=(128, 256, 512, 512),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=2,
        **options,
    )


def _of_transformers(family: str, **sizes: object) -> Callable[[], Module]:
    return lambda: getattr(transformers, f"{family}Model")(getattr(transformers, f"{family}Config")(**sizes))


def _detr() -> Module:
    backbone = transformers.AutoConfig.for_model("resnet", out_features=["stage4"])
    return _of_transformers("Detr", backbone_config=backbone)()


_PICTURES = {"pixel_values": (64, 3, 224, 224)}
_FLUX = {"hidden_states": (1, 4096, 64), "encoder_hidden_states": (1, 512, 4096), "pooled_projections": (1, 768)}
_FLUX |= {"timestep": (1,), "img_ids": (4096, 3), "txt_ids": (512, 3)}
_WHISPER = {"d_model": 768, "encoder_layers": 12, "decoder_layers": 12, "use_cache": False}
_WHISPER |= {
    f"{part}_{size}": n for part in ("encoder", "decoder") for size, n in (("attention_heads", 12), ("ffn_dim", 3072))
}

ARCHITECTURES = {
    "sd15": Architecture(
        lambda: diffusers.UNet2DConditionModel(cross_attention_dim=768),
        {"sample": (2, 4, 64, 64), "timestep": (2,), "encoder_hidden_states": (2, 77, 768)},
    ),
    "sdxl": Architecture(
        sdxl_unet, {"sample": (2, 4, 128, 128), "timestep": (2,), "encoder_hidden_states": (2, 77, 2048)}
    ),
    "flux": Architecture(  # a fifth of its layers
        lambda: diffusers.FluxTransformer2DModel(num_layers=4, num_single_layers=8), _FLUX, dtype=torch.bfloat16
    ),
    "vae": Architecture(vae, {"z": (1, 4, 128, 128)}, "decode"),
    "video_vae": Architecture(diffusers.AutoencoderKLWan, {"z": (1, 16, 2, 60, 104)}, "decode"),
    "resnet": Architecture(_of_transformers("ResNet"), _PICTURES),
    "convnext": Architecture(_of_transformers("ConvNext"), _PICTURES),
    "vit": Architecture(_of_transformers("ViT"), _PICTURES),
    "detr": Architecture(_detr, {"pixel_values": (4, 3, 800, 1056)}),
    "whisper": Architecture(
        _of_transformers("Whisper", **_WHISPER), {"input_features": (8, 80, 3000), "decoder_input_ids": Ids((8, 128))}
    ),
    "bert": Architecture(_of_transformers("Bert"), {"input_ids": Ids((32, 128))}),
    "t5": Architecture(
        _of_transformers("T5", d_model=768, d_ff=3072, num_layers=12, num_heads=12, use_cache=False),
        {"input_ids": Ids((16, 512)), "decoder_input_ids": Ids((16, 128))},
    ),
}
