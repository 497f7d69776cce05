"""`resize`, and its gradient."""

import math
from typing import NamedTuple

import numpy as np

from vkgemm._core.caps import Caps
from vkgemm._core.errors import UnsupportedError
from vkgemm._plan.layout import Layout, Shape
from vkgemm._plan.loops import check_turns
from vkgemm._plan.matmul.patches import innermost_first
from vkgemm._plan.plan import Builder, Operand, Plan, float_bits
from vkgemm._plan.windows.images import RUN, check_image, dispatch_grid, for_each_axis, has_channels_last, image_layout

MODES = ("nearest", "nearest-exact", "linear")  # as in shaders/windows/resize.comp, which has one more for corners
LONGEST_AXIS = 1 << 24  # float32 holds each place up to here


class Resizing(NamedTuple):
    sizes: Shape  # of the result
    mode: str
    align_corners: bool
    scales: tuple[float, ...] = ()  # by which the image grew, where that is not the ratio of its sizes
    backward: bool = False

    def steps(self, original: Shape, resized: Shape) -> list[float]:
        """For each axis, how far one step in the resized image goes in the original. It is rounded as in PyTorch."""
        if self.align_corners:
            return [float(np.float32(a - 1) / max(b - 1, 1)) * (b > 1) for a, b in zip(original, resized, strict=True)]
        axes = zip(original, resized, self.scales or [0] * len(original), strict=True)
        return [1 / scale if scale else float(np.float32(a) / b) for a, b, scale in axes]


def plan_resize(caps: Caps, x: Layout, out: None, overlapping: bool, resizing: Resizing) -> Plan:
    check_image("resize", x=x)
    if resizing.mode not in MODES or (resizing.align_corners and resizing.mode != "linear"):
        raise ValueError(f'resize: mode must be one of {MODES}, and "linear" to align corners, not {resizing.mode!r}')
    given, sizes = x.shape[2:], for_each_axis("resize", "size", resizing.sizes, len(x.shape) - 2)
    if resizing.scales and (len(resizing.scales) != len(sizes) or resizing.align_corners):
        raise ValueError(f"resize: scales needs {len(sizes)} numbers, and corners that are not aligned")
    if max(*given, *sizes) > LONGEST_AXIS:
        raise UnsupportedError(f"resize: an axis may have at most {LONGEST_AXIS:,} elements")
    builder = Builder("resize", caps, inputs=1)
    y = builder.output(image_layout(x.type, (*x.shape[:2], *sizes), has_channels_last(x)))
    check_image("resize", result=y.layout)
    steps = resizing.steps(sizes, given) if resizing.backward else resizing.steps(given, sizes)
    reach = 2 if resizing.mode == "linear" else 1
    reads = reach ** len(sizes)
    if resizing.backward:
        reads = math.prod(min(int(reach / max(step, 1e-20)) + 3, size) for step, size in zip(steps, given, strict=True))
        check_turns(builder, 3 * RUN * reads, f"the gradient of growing to {given}")
    constants = {"MODE": MODES.index(resizing.mode) + resizing.align_corners, "BACKWARD": resizing.backward}
    numbers = (*innermost_first(tuple(map(float_bits, steps)), float_bits(1)), 0)
    dispatch_grid(builder, "resize", Operand(0, x), y, constants, numbers, reads)
    return builder.plan
