"""Published image models with their real weights, on "vk" beside the CPU. Run it with scripts/torch-models."""

import diffusers
import numpy as np
import torch

from vkgemm.diffusers import load

DIFFUSION, DECODER = "google/ddpm-cifar10-32", "stabilityai/sd-vae-ft-mse"


def pictures_of(pipeline):
    ddim = diffusers.DDIMPipeline(pipeline.unet, pipeline.scheduler)
    return ddim(generator=torch.Generator().manual_seed(0), num_inference_steps=10, output_type="np").images


def test_a_diffusion_model_makes_the_cpus_picture():
    expected = pictures_of(diffusers.DiffusionPipeline.from_pretrained(DIFFUSION))
    pipeline = load(DIFFUSION, dtype=torch.float32)
    assert pipeline.device.type == "vk"
    assert expected.std() > 0.1
    assert np.abs(pictures_of(pipeline) - expected).max() < 1 / 255


@torch.no_grad()
def test_sds_vae_gives_a_picture_back_in_float16():
    across = torch.linspace(-1, 1, 64)
    disc = (across**2 + across[:, None] ** 2 < 0.4) * 1.6 - 0.8
    picture = torch.stack(torch.broadcast_tensors(disc, across, across[:, None]))[None]
    vae = diffusers.AutoencoderKL.from_pretrained(DECODER)
    expected = vae(picture).sample
    found = vae.to("vk", torch.float16)(picture.to("vk", torch.float16)).sample.cpu()
    assert (found - expected).norm() < 1e-2 * expected.norm()
    assert (found - picture).abs().mean() < 0.1
