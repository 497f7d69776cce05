"""The speed targets for an H100, as data. bench/scores.py sets a run's figures beside them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from bench.suites import EXPERT_MS, EXPERT_SHAPES, INT4_FORMATS, LADDER_MS, LADDER_SHAPE, attention_shape
from vkgemm._bench.runner import AUTOMATIC, NO_LANE_ORDER
from vkgemm._bench.workload import Shape


@dataclass(frozen=True)
class Time:
    format: str
    m: int
    most_us: float
    op: str = "linear"
    shape: Shape = LADDER_SHAPE
    path: str = AUTOMATIC


@dataclass(frozen=True)
class OverRead:
    """The time at m = 1, as a multiple of what the run's read ceiling gives for the weights' bytes."""

    format: str
    most: float
    op: str = "linear"


@dataclass(frozen=True)
class SpeedUp:
    """Over ggml, on the rows of some suites."""

    statistic: Literal["geometric mean", "least"]
    suites: tuple[str, ...]
    least: float
    format: str | None = None  # None is all of them
    path: str | None = None
    but_format: str | None = None
    head_size: int | None = None


@dataclass(frozen=True)
class Fall:
    """From the time at one m to the time at any larger one."""

    format: str
    most_percent: float


@dataclass(frozen=True)
class Host:
    """The worst of the host figures whose names start with `figure`."""

    figure: str
    description: str
    bound: float
    is_most: bool


Target = Time | OverRead | SpeedUp | Fall | Host

_FOUR_BIT_US = dict(zip(LADDER_MS, (16, 19, 21, 22, 24, 34, 50, 80, 245, 765), strict=True))
_LADDER_MEANS = {"Q4_0": 2.0, "Q4_K": 2.0, "Q6_K": 1.7, "Q8_0": 1.7, "F16": 1.5}
_PATH_SPEED_UPS = {"coopmat2": 1.0, "coopmat": 2.0, NO_LANE_ORDER: 1.0, "packed": 1.0}
_PATH_US = {"coopmat2": (42, 260, 950), NO_LANE_ORDER: (40, 270, 1000), "packed": (80, 1150, 4200)}
_EXPERTS_US = {"Q4_K": (9.7, 80, 130, 340), "MXFP4": (16, 110, 260, 700)}
# PyTorch 2.11's CUDA int4 kernel, with groups of 32.
_TORCH_INT4_US = dict(zip(LADDER_MS, (20.7, 21.4, 28.0, 44.1, 68.0, 132, 271, 533, 2105, 8391), strict=True))
_SCALED_US = {"I8": 470, "E4M3": 1000}
_LONG_DECODING_US = {"F16": 56, "Q8_0": 42, "Q4_0": 36}
_PREFILL_SPEED_UPS = {"coopmat2": 1.0, "coopmat": 3.0, NO_LANE_ORDER: 1.0, "plain": 1.0}
_PREFILL_US = {"coopmat2": (1100, 600), NO_LANE_ORDER: (1700, 900), "plain": (7000, 3600)}

TARGETS: tuple[Target, ...] = (
    *(Time(format, m, most_us) for format in ("Q4_0", "Q4_K") for m, most_us in _FOUR_BIT_US.items()),
    *(SpeedUp("geometric mean", ("ladder",), least, format) for format, least in _LADDER_MEANS.items()),
    *(SpeedUp("least", ("ladder",), 1.1, format) for format in ("Q4_0", "Q4_K", "Q6_K", "Q8_0")),
    SpeedUp("least", ("ladder", "formats"), 1.0, but_format="F32"),
    # Not like for like: vkgemm keeps float32 accuracy here, and ggml narrows to float16.
    SpeedUp("least", ("formats",), 1.0, "F32"),
    # The gain is to hold on other layers, so they get the ladder's bounds.
    SpeedUp("geometric mean", ("layers",), _LADDER_MEANS["Q4_K"], "Q4_K"),
    SpeedUp("least", ("layers",), 1.1),
    Fall("Q4_K", 10.0),
    *(SpeedUp("least", ("paths",), least, "Q4_K", path) for path, least in _PATH_SPEED_UPS.items()),
    *(
        Time("Q4_K", m, most_us, path=path)
        for path, times in _PATH_US.items()
        for m, most_us in zip((16, 512, 2048), times, strict=True)
    ),
    *(
        Time(format, m, most_us, "moe_linear", shape)
        for format, shape in EXPERT_SHAPES.items()
        for m, most_us in zip(EXPERT_MS, _EXPERTS_US[format], strict=True)
    ),
    *(Time(format, m, most_us) for format in INT4_FORMATS for m, most_us in _TORCH_INT4_US.items()),
    *(Time(format, 2048, most_us, "scaled_mm") for format, most_us in _SCALED_US.items()),
    *(OverRead(format, 1.3, "scaled_mm") for format in _SCALED_US),
    Host("call_us", "Host time of an eager call, µs", 30.0, is_most=True),
    Host("first_result_s", "First result with cold caches, s", 2.0, is_most=True),
    Host("upload_gb_per_s", "Upload, GB/s", 2.0, is_most=False),
    Time("F16", 4096, 950, "attention", attention_shape(4096)),
    Time("F16", 4096, 530, "causal_attention", attention_shape(4096)),
    Time("F16", 1, 21, "attention", attention_shape(8192)),
    *(Time(format, 1, most_us, "attention", attention_shape(32768)) for format, most_us in _LONG_DECODING_US.items()),
    *(SpeedUp("least", ("attention",), least, "F16", path) for path, least in _PREFILL_SPEED_UPS.items()),
    *(
        Time("F16", 4096, most_us, op, attention_shape(4096), path)
        for path, times in _PREFILL_US.items()
        for op, most_us in zip(("attention", "causal_attention"), times, strict=True)
    ),
    *(SpeedUp("least", ("attention",), 1.0, "F16", head_size=d) for d in (64, 256)),
)
