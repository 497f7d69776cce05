"""A model on the host, in the one form that both loaders give: its sizes, and its tensors under GGUF's names."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._checkpoints.rope import scaling

Tensor = vg.Quantized | NDArray[Any]

ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")


@dataclass(frozen=True)
class Config:
    layers: int
    width: int
    ffn_width: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    eps: float
    rope_base: float
    rope_style: Literal["adjacent", "neox"]
    rope_gain: float = 1.0  # of q and of k
    window: int | None = None  # the most keys that a query sees, its own among them
    full_layers: tuple[int, ...] = ()  # those that have no window


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    tensors: Mapping[str, Tensor]
    metadata: Mapping[str, Any] = field(default_factory=dict, repr=False)  # of a GGUF file, which holds its tokenizer

    def __post_init__(self) -> None:
        """A tensor that the model would ignore means another architecture, whose output would be silently wrong."""
        if "token_embd.weight" not in self.tensors:
            raise ValueError("the model lacks the tensor token_embd.weight")
        if self.config.layers > len(self.tensors):
            raise ValueError(f"the model's {len(self.tensors)} tensors are too few for {self.config.layers} layers")
        shapes = self._shapes()
        for name in self.tensors:
            if name not in shapes:
                raise ValueError(f"the model has a tensor that this example cannot use: {name}")
        for name, shape in shapes.items():
            if name not in self.tensors:
                raise ValueError(f"the model lacks the tensor {name}")
            if self.tensors[name].shape != shape:
                raise ValueError(f"{name} has shape {self.tensors[name].shape}, but the model's sizes give {shape}")

    @property
    def vocabulary(self) -> int:
        return int(self.tensors["token_embd.weight"].shape[0])

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        c = self.config
        q, kv, table = c.heads * c.head_dim, c.kv_heads * c.head_dim, (self.vocabulary, c.width)
        layer: dict[str, tuple[int, ...]] = {
            "attn_norm.weight": (c.width,),
            "attn_q.weight": (q, c.width),
            "attn_k.weight": (kv, c.width),
            "attn_v.weight": (kv, c.width),
            "attn_output.weight": (c.width, q),
            "ffn_norm.weight": (c.width,),
            "ffn_gate.weight": (c.ffn_width, c.width),
            "ffn_up.weight": (c.ffn_width, c.width),
            "ffn_down.weight": (c.width, c.ffn_width),
        }
        if "blk.0.attn_q.bias" in self.tensors:
            layer |= {"attn_q.bias": (q,), "attn_k.bias": (kv,), "attn_v.bias": (kv,)}
        if "blk.0.attn_q_norm.weight" in self.tensors:
            layer |= {"attn_q_norm.weight": (c.head_dim,), "attn_k_norm.weight": (c.head_dim,)}
        optional = {"output.weight": table, "rope_freqs.weight": (c.head_dim // 2,)}
        return {
            "token_embd.weight": table,
            "output_norm.weight": (c.width,),
            **{name: shape for name, shape in optional.items() if name in self.tensors},
            **{f"blk.{i}.{name}": shape for i in range(c.layers) for name, shape in layer.items()},
        }


def require_architecture(name: object) -> None:
    if name not in ARCHITECTURES:
        raise ValueError(f"the architecture {name!r} is not supported; these are: {', '.join(ARCHITECTURES)}")


def read_settings(
    settings: Mapping[str, Any], rope_style: Literal["adjacent", "neox"]
) -> tuple[Config, dict[str, Tensor]]:
    """From the fields of a transformers config: the sizes, and the tensor that stands for any rope scaling."""
    require_architecture(model_type := settings["model_type"])
    rope = settings["rope_parameters"]
    if settings.get("hidden_act", "silu") != "silu":
        raise ValueError(f"a model with hidden_act = {settings['hidden_act']!r} is not supported")
    if (part := rope.get("partial_rotary_factor", 1)) != 1:
        raise ValueError(f"a model with partial_rotary_factor = {part!r} is not supported")

    def size(key: str, default: int | None = None) -> int:
        if not isinstance(value := settings.get(key, default), int) or value < 1:
            raise ValueError(f"the model's {key} must be a positive integer, not {value!r}")
        return value

    width, heads = size("hidden_size"), size("num_attention_heads")
    head_dim = size("head_dim", width // heads)
    divisors, gain = scaling(rope, head_dim)
    # transformers' Llama has no window, whatever its config.json says.
    slides = model_type != "llama" and settings.get("sliding_window") is not None
    kinds = settings["layer_types"] if slides and model_type != "mistral" else []
    config = Config(
        layers=size("num_hidden_layers"),
        width=width,
        ffn_width=size("intermediate_size"),
        heads=heads,
        kv_heads=size("num_key_value_heads"),
        head_dim=head_dim,
        context=size("max_position_embeddings"),
        eps=settings["rms_norm_eps"],
        rope_base=rope["rope_theta"],
        rope_style=rope_style,
        rope_gain=gain,
        window=size("sliding_window") if slides else None,
        full_layers=tuple(i for i, kind in enumerate(kinds) if kind == "full_attention"),
    )
    return config, {"rope_freqs.weight": divisors.astype(np.float32)} if np.any(divisors != 1) else {}
