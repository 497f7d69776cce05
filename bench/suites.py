"""What is measured, as data."""

from __future__ import annotations

from dataclasses import dataclass, replace

from vkgemm._bench.attention import Sizes
from vkgemm._bench.runner import AUTOMATIC, NO_LANE_ORDER
from vkgemm._bench.workload import Sweep
from vkgemm._weights.formats import DENSE_FORMATS, GGUF_FORMATS

LADDER_SHAPE = (4096, 14336)
LADDER_FORMATS = ("Q4_0", "Q4_K", "Q6_K", "Q8_0", "F16")
LADDER_MS = (1, 2, 4, 8, 16, 32, 64, 128, 512, 2048)
# The ggml path that each of ours is set against.
GGML_PATHS = {
    AUTOMATIC: AUTOMATIC,
    "coopmat2": "coopmat2",
    "coopmat": "coopmat",
    NO_LANE_ORDER: "coopmat",
    "packed": "plain",
    "plain": "plain",
}
GGML_LACKS = "ggml's Vulkan backend does not have this format"  # the reason on such rows
# Experts, experts for each token, n and k: Qwen3 30B-A3B's gate, and gpt-oss 20B's down projection.
EXPERT_SHAPES = {"Q4_K": (128, 8, 768, 2048), "MXFP4": (32, 4, 2880, 2880)}
EXPERT_MS = (1, 32, 512, 2048)
INT4_FORMATS = ("INT4_G32", "INT4_G128")
TORCH_BACKENDS = {"flash2": "FlashAttention-2", "cudnn": "cuDNN"}

_FORCED_PATHS = ("coopmat2", "coopmat", NO_LANE_ORDER, "plain")
_OTHER_FORMATS = tuple(name for name in (*GGUF_FORMATS, *DENSE_FORMATS) if name not in LADDER_FORMATS)
_LAYER_MS = (1, 4, 16, 128, 512)
_Q4_K_LAYERS = (
    (576, 1536),  # SmolLM2 135M: down
    (1024, 4096),  # Llama 3 8B: keys
    (4096, 4096),  # Llama 3 8B: queries
    (14336, 4096),  # Llama 3 8B: gate
    (3584, 18944),  # Qwen2.5 7B: down
    (8192, 28672),  # Llama 3 70B: down
    (152064, 3584),  # Qwen2.5 7B: output
)
_Q8_0_LAYERS = ((1536, 576),)  # SmolLM2 135M: gate, whose rows are no whole number of Q4_K's blocks
# Many are just past the edge of a tile, where a cliff would be.
_SMALL_STEPS = (3, 5, 6, 7, 9, 12, 17, 20, 24, 33, 40, 48, 56, 65, 80, 96, 112)
_LARGE_STEPS = (129, 160, 192, 256, 257, 320, 384, 513, 640, 768, 1024, 1025, 1536)


@dataclass(frozen=True)
class Part:
    """The cases of a suite that share an operation, peers and paths."""

    sweeps: tuple[Sweep, ...]
    peers: tuple[str, ...] = ()
    paths: tuple[str, ...] = (AUTOMATIC,)
    op: str = "linear"
    name: str = ""  # tells it from the suite's other parts

    def shrunk(self) -> Part:
        """Two values of m, on shapes small enough for a CPU driver."""
        shrinkers = {"attention": _small_attention, "causal_attention": _small_attention, "moe_linear": _small_experts}
        shrink = shrinkers.get(self.op, _small_product)
        return replace(self, sweeps=tuple(map(shrink, self.sweeps)))


def attention_shape(keys: int, d: int = 128) -> Sizes:
    return Sizes(heads=32, kv_heads=8, keys=keys, d=d)


def _small_product(sweep: Sweep) -> Sweep:
    return Sweep(sweep.formats, tuple((n // 256 + k // 512, 256) for n, k in sweep.shapes), sweep.ms[:2])


def _small_experts(sweep: Sweep) -> Sweep:
    return Sweep(sweep.formats, tuple((e // 8, top // 2, n // 48, 256) for e, top, n, _ in sweep.shapes), sweep.ms[:2])


def _small_attention(sweep: Sweep) -> Sweep:
    shapes = tuple((4, 2, keys // 64, d) for _, _, keys, d in sweep.shapes)
    return Sweep(sweep.formats, shapes, tuple(m // 64 or m for m in sweep.ms[:2]))


_EXPERTS = tuple(Sweep((format,), (shape,), EXPERT_MS) for format, shape in EXPERT_SHAPES.items())
_PREFILL = Sweep(("F16",), (attention_shape(4096),), (4096,))
_DECODING = Sweep(("F16",), (attention_shape(8192),), (1,))
_LONG_DECODING = Sweep(("F16", "Q8_0", "Q4_0"), (attention_shape(32768),), (1,))
_OTHER_HEAD_SIZES = (
    replace(_PREFILL, shapes=(attention_shape(4096, 64), attention_shape(4096, 256))),
    replace(_DECODING, shapes=(attention_shape(8192, 64), attention_shape(8192, 256))),
)

SUITES: dict[str, tuple[Part, ...]] = {
    "ladder": (Part((Sweep(LADDER_FORMATS, (LADDER_SHAPE,), LADDER_MS),), ("ggml", "cublas")),),
    "formats": (Part((Sweep(_OTHER_FORMATS, (LADDER_SHAPE,), (1, 16, 512, 2048)),), ("ggml",)),),
    "layers": (
        Part(
            (Sweep(("Q8_0",), _Q8_0_LAYERS, _LAYER_MS), Sweep(("Q4_K",), _Q4_K_LAYERS, _LAYER_MS)), ("ggml", "cublas")
        ),
    ),
    "steps": (Part((Sweep(("Q4_K",), (LADDER_SHAPE,), _SMALL_STEPS + _LARGE_STEPS),)),),
    "paths": (Part((Sweep(("Q4_K",), (LADDER_SHAPE,), (16, 512, 2048)),), ("ggml",), (*_FORCED_PATHS, "packed")),),
    "experts": (Part(_EXPERTS, ("ggml",), op="moe_linear"),),
    "groups": (
        Part((Sweep(INT4_FORMATS, (LADDER_SHAPE,), LADDER_MS),), ("torch",)),
        Part((Sweep(("INT2_G64", "INT8_G128", "INT2_ROW"), (LADDER_SHAPE,), (1, 16, 512)),), name="2 and 8 bits"),
    ),
    "scaled": (
        Part((Sweep(("I8", "E4M3", "INT2_ROW"), (LADDER_SHAPE,), (1, 4, 16, 128, 512, 2048)),), op="scaled_mm"),
    ),
    "host": (Part((Sweep(("Q4_K", "F16"), (LADDER_SHAPE,), (1, 16)),), op="host"),),
    "attention": (
        Part((_PREFILL, _DECODING, _LONG_DECODING), ("ggml", "torch"), op="attention"),
        Part((_PREFILL,), ("ggml", "torch"), op="causal_attention", name="causal"),
        Part(_OTHER_HEAD_SIZES, ("ggml", "torch"), op="attention", name="head sizes"),
        Part((replace(_DECODING, ms=(2, 4, 8, 16)),), op="attention", name="steps"),
        Part((_PREFILL,), ("ggml",), _FORCED_PATHS, "attention", "paths"),
        Part((_PREFILL,), ("ggml",), _FORCED_PATHS, "causal_attention", "causal paths"),
        Part((), ("torch",), _FORCED_PATHS, "agreement", "agreement"),
    ),
}
