"""Tiny pipelines of each family, with random weights."""

import diffusers as d
import gguf
import numpy as np
import torch
import transformers as tf
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<pad>", "</s>", "<unk>", "a", "lighthouse", "at", "dusk"]
Q8_0 = gguf.GGMLQuantizationType.Q8_0
PROMPT = "a lighthouse at dusk"
TEXT = {"vocab_size": len(WORDS), "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
T5 = {"vocab_size": len(WORDS), "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
VIDEO_VAE = {"base_dim": 8, "z_dim": 16, "dim_mult": [1, 1], "num_res_blocks": 1, "temperal_downsample": [True]}


def tokenizer():
    words = Tokenizer(models.WordLevel({word: place for place, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=words, model_max_length=8, chat_template="{{ messages[0].content }}", **special
    )


def clip(kind=tf.CLIPTextModel):
    return kind(tf.CLIPTextConfig(**TEXT, projection_dim=32, max_position_embeddings=8))


def vae(channels=4, **options):
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return d.AutoencoderKL(
        **blocks, block_out_channels=(16, 16), norm_num_groups=4, latent_channels=channels, **options
    )


def unet(**options):
    return d.UNet2DConditionModel(
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(32, 32),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        sample_size=8,
        **options,
    )


def sd15():
    scheduler = d.PNDMScheduler(steps_offset=1, skip_prk_steps=True)
    return d.StableDiffusionPipeline(
        vae(), clip(), tokenizer(), unet(cross_attention_dim=32), scheduler, None, None, None, False
    )


def sdxl():
    added = {
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 8,
        "projection_class_embeddings_input_dim": 80,
    }
    denoiser = unet(cross_attention_dim=64, use_linear_projection=True, **added)
    encoders = clip(), clip(tf.CLIPTextModelWithProjection), tokenizer(), tokenizer()
    return d.StableDiffusionXLPipeline(vae(), *encoders, denoiser, d.EulerDiscreteScheduler())


def flux():
    denoiser = d.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
    )
    encoders = clip(), tokenizer(), tf.T5EncoderModel(tf.T5Config(**T5)), tokenizer()
    return d.FluxPipeline(d.FlowMatchEulerDiscreteScheduler(), vae(shift_factor=0.1), *encoders, denoiser)


def z_image():
    sizes = {"dim": 32, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": 32}
    denoiser = d.ZImageTransformer2DModel(in_channels=4, axes_dims=[8, 4, 4], axes_lens=[64, 16, 16], **sizes)
    for token in (denoiser.x_pad_token, denoiser.cap_pad_token):  # which start unset
        torch.nn.init.normal_(token)
    encoder = tf.Qwen3Model(tf.Qwen3Config(**TEXT, num_key_value_heads=2, head_dim=16))
    return d.ZImagePipeline(d.FlowMatchEulerDiscreteScheduler(), vae(shift_factor=0.1), encoder, tokenizer(), denoiser)


def qwen_image():
    sizes = {"num_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 32}
    denoiser = d.QwenImageTransformer2DModel(axes_dims_rope=(8, 4, 4), **sizes)
    rope = {"rope_type": "default", "mrope_section": [2, 2, 4], "rope_theta": 1e4}
    tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    config = tf.Qwen2_5_VLConfig(
        text_config=TEXT | {"num_key_value_heads": 2, "rope_parameters": rope}, vision_config=tower
    )
    parts = d.AutoencoderKLQwenImage(**VIDEO_VAE), tf.Qwen2_5_VLForConditionalGeneration(config), tokenizer(), denoiser
    return d.QwenImagePipeline(d.FlowMatchEulerDiscreteScheduler(), *parts)


def wan():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "text_dim": 32, "freq_dim": 32, "ffn_dim": 64}
    return d.WanPipeline(
        tokenizer(),
        tf.UMT5EncoderModel(tf.UMT5Config(**T5)),
        d.AutoencoderKLWan(**VIDEO_VAE, scale_factor_temporal=2, scale_factor_spatial=2),
        d.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
        d.WanTransformer3DModel(num_layers=1, rope_max_seq_len=16, **sizes),
    )


FAMILIES = {each.__name__: each for each in (sd15, sdxl, flux, z_image, qwen_image, wan)}
_SHORT = {"max_sequence_length": 8}
_CALLS = {"flux": _SHORT, "z_image": _SHORT, "qwen_image": _SHORT, "wan": _SHORT | {"num_frames": 3}}


def picture(pipeline, family, steps=2):
    pipeline.set_progress_bar_config(disable=True)
    sizes = {"height": 16, "width": 16, "num_inference_steps": steps, **_CALLS.get(family, {})}
    result = pipeline(PROMPT, generator=torch.Generator().manual_seed(0), output_type="pt", **sizes)[0]
    return result.float().cpu()


def write_gguf(path, tensors, rename=str, flattened=()):
    """With gguf's own encoder. Gives what the file's tensors decode to."""
    writer, decoded = gguf.GGUFWriter(path, "test"), {}
    for name, tensor in tensors.items():
        values = stored = tensor.numpy()
        if name in flattened:
            writer.add_array(f"comfy.gguf.orig_shape.{rename(name)}", list(values.shape))
            stored = values.reshape(-1, 32)
        if stored.ndim == 2 and stored.shape[1] % 32 == 0:
            writer.add_tensor(rename(name), blocks := gguf.quantize(stored, Q8_0), raw_dtype=Q8_0)
            values = gguf.dequantize(blocks, Q8_0).reshape(values.shape)
        else:
            writer.add_tensor(rename(name), values)
        decoded[name] = torch.from_numpy(np.array(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return decoded
