"""Tiny vision-language models with random weights, and prompts that hold an image."""

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

from tests.support.checkpoints import EXPERTS, GEMMA_4, SIZES, STATEFUL, WORDS, random_ids

IMAGE, START, END, VIDEO, SOUND = range(WORDS - 5, WORDS)
IMAGE_TOKENS = 4
# As SmolVLM's does, it takes only lists of parts.
TEMPLATE = (
    "{% for m in messages %}w3 {% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }} "
    "{% endfor %}w4 {% endfor %}{{ 'w3 w5' * add_generation_prompt }}"
)
_TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
_PATCHES = _TOWER | {"image_size": 16, "patch_size": 4}
_QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 64, "depth": 1, "num_heads": 1, "patch_size": 4}
_QWEN_TOWER |= {"out_hidden_size": 64, "num_position_embeddings": 9}
_QWEN = {"video_token_id": VIDEO, "vision_start_token_id": START, "vision_end_token_id": END}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
_WINDOWS = {"layer_types": GEMMA_4["layer_types"], "sliding_window": 6}
_GEMMA_4 = {"video_token_id": VIDEO, "audio_token_id": SOUND}
_GEMMA_4_TOWER = _TOWER | {"num_key_value_heads": 1, "head_dim": 32, "patch_size": 4, "pooling_kernel_size": 2}
_GEMMA_4_TOWER |= {"position_embedding_size": 8}
_GEMMA_4_EXPERTS = GEMMA_4 | EXPERTS | {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0}
_SEES_BOTH_WAYS = {"use_bidirectional_attention": "vision", "pad_token_id": 0}

# The model's type, and the changes to its text's config, its tower's config, and the rest of its own.
MODELS = {
    "llava": ("llava", {"model_type": "llama"}, _PATCHES | {"patch_size": 8}, {"vision_feature_layer": -1}),
    "idefics3": ("idefics3", {"model_type": "llama"}, _PATCHES, {}),
    "mistral3": ("mistral3", {"model_type": "mistral"}, _PATCHES | {"head_dim": 32}, {}),
    "gemma3": ("gemma3", _WINDOWS, _PATCHES | {"vision_use_head": False}, {"mm_tokens_per_image": IMAGE_TOKENS}),
    "gemma4": ("gemma4", STATEFUL["gemma4_text"] | {"pad_token_id": 0}, _GEMMA_4_TOWER, _GEMMA_4),
    "gemma4_moe": ("gemma4", _GEMMA_4_EXPERTS | _SEES_BOTH_WAYS, _GEMMA_4_TOWER, _GEMMA_4),
    "qwen3_vl": ("qwen3_vl", {"rope_parameters": _MROPE}, _QWEN_TOWER | {"deepstack_visual_indexes": [0]}, _QWEN),
    "qwen3_5": ("qwen3_5", STATEFUL["qwen3_5_text"], _QWEN_TOWER, _QWEN),
    "paligemma": ("paligemma", {}, _PATCHES | {"patch_size": 8, "vision_use_head": False}, {"projection_dim": 64}),
    "llama4": (
        "llama4",
        {"num_local_experts": 2, "intermediate_size_mlp": 96, "no_rope_layers": [1, 0], "attention_chunk_size": 64},
        _PATCHES
        | {"intermediate_size": 128, "projector_input_dim": 32, "projector_output_dim": 32, "vision_output_dim": 32},
        {},
    ),
}


def random_vision_model(name, **changes):
    model_type, text, tower, others = MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        model_type, text_config=SIZES | text, vision_config=dict(tower), tie_word_embeddings=False, **others
    )
    config.update({"image_token_id": IMAGE} | changes)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for each in model.parameters():
            each.add_(torch.randn_like(each) * 0.1)
    return model


def marking_tokenizer():
    """Words such as "w7", and the marks of an image."""
    marks = {IMAGE: "<image>", START: "<start>", END: "<end>", VIDEO: "<video>"}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({marks.get(i, f"w{i}"): i for i in range(WORDS)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    names = {"image_token": "<image>", "boi_token": "<start>", "eoi_token": "<end>", "video_token": "<video>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2", extra_special_tokens=names)


def processor_for(name):
    """For the two models whose processors need no torchvision."""
    parts, size = {"tokenizer": marking_tokenizer(), "chat_template": TEMPLATE}, {"height": 16, "width": 16}
    if name == "gemma3":
        parts["chat_template"] = TEMPLATE.replace("<image>", "<start>")
        return transformers.Gemma3Processor(
            transformers.Gemma3ImageProcessorPil(size=size), image_seq_length=4, **parts
        )
    images = transformers.CLIPImageProcessorPil(size=size, do_center_crop=False)
    return transformers.LlavaProcessor(images, patch_size=8, vision_feature_select_strategy="full", **parts)


def write_vision_folder(folder, name):
    """Gives the model, which never answers with an image's marks or the end."""
    model = random_vision_model(name)
    model.generation_config.suppress_tokens = [2, *range(IMAGE, WORDS)]
    model.save_pretrained(folder)
    processor_for(name).save_pretrained(folder)
    return model


def random_image(seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (16, 24, 3), np.uint8))


def text_ids(*shape):
    return random_ids(*shape).clamp(max=IMAGE - 1)


def prompt_for(config, has_image):
    """What the model's processor would give for ten tokens."""
    ids, kind, pixels = text_ids(1, 10), config.model_type, torch.Generator().manual_seed(1)
    if has_image:
        ids[0, 2:8] = torch.tensor([START, *[IMAGE] * IMAGE_TOKENS, END])
    inputs, marks = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, (ids == IMAGE).long()
    image = {"pixel_values": torch.rand(1, 3, 16, 16, generator=pixels)}
    if kind in ("gemma3", "paligemma"):
        inputs["token_type_ids"] = marks if kind == "gemma3" else torch.zeros_like(ids)
    elif kind == "gemma4":
        inputs["mm_token_type_ids"], places = marks, torch.cartesian_prod(torch.arange(4), torch.arange(4))
        image = {"pixel_values": image["pixel_values"].view(1, 16, 48), "image_position_ids": places[None]}
    elif kind.startswith("qwen"):
        inputs["mm_token_type_ids"] = marks
        image = {"pixel_values": torch.rand(16, 96, generator=pixels), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    elif kind == "mistral3":
        image["image_sizes"] = torch.tensor([[16, 16]])
    elif kind == "idefics3":
        image["pixel_values"] = image["pixel_values"][None]
    return inputs | (image if has_image else {})
