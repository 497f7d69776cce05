"""An image as the x of a product, whose kernel gathers the patches (shaders/matmul/patches.glsl)."""

import math
from typing import NamedTuple

from vkgemm._plan.layout import Shape

MOST_FIXED_TAPS = 64


class Window(NamedTuple):
    """Each field has a number for each spatial axis."""

    taps: Shape
    stride: Shape
    padding: Shape  # before the image; it may be negative. After it there is as much as the windows need
    dilation: Shape

    @property
    def spans(self) -> Shape:
        return tuple((taps - 1) * gap + 1 for taps, gap in zip(self.taps, self.dilation, strict=True))


class Patches(NamedTuple):
    window: Window
    sizes: Shape  # of the image
    counts: Shape  # of the windows along each axis

    def constants(self, for_any_size: bool) -> dict[str, int]:
        taps, is_dense = innermost_first(self.window.taps), self.window.spans == self.window.taps
        is_fixed = is_dense and math.prod(taps) <= MOST_FIXED_TAPS and not for_any_size
        fixed = {"FIXED_TAPS_X": taps[0], "FIXED_TAPS_Y": taps[1]} if is_fixed else {}
        return fixed | {"RANK": 3 if for_any_size else len(self.sizes)}

    def table(self, k: int) -> dict[str, Shape]:
        fields = self.window._asdict() | {"counts": self.counts}
        table = {name: (*innermost_first(each, int(name != "padding")), 0) for name, each in fields.items()}
        return table | {"imageSize": (*innermost_first(self.sizes), k // math.prod(self.window.taps) // 8)}


def innermost_first(numbers: Shape, absent: int = 1) -> Shape:
    """For a shader's vector of three unsigned numbers."""
    return (*(each % 2**32 for each in reversed(numbers)), *[absent] * (3 - len(numbers)))
