"""How long a GPU is kept busy before each timing. Every engine and the ceilings follow this one rule."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

WAKING_WARMUP_S = 1.0  # a GPU that has long been idle runs at a sixth of its clock, at times for over 0.3 s
COLD_WARMUP_S = 0.3
WARMUP_S = 0.05
HEAVY_WARMUP_S = 0.15  # heavy work meets the power limit, which takes a while to lower the clock
_HEAVY_US = 200.0
_IDLE_S = 0.1
_ASLEEP_S = 1.0


class Pacer:
    def __init__(self, is_gpu: bool) -> None:
        self._is_gpu = is_gpu
        self._busy_until = -math.inf

    def time_us(self, measure: Callable[[float], float]) -> float:
        """`measure(seconds)` repeats a call for that long, and then gives the call's microseconds."""
        if not self._is_gpu:
            return measure(0.0)
        pause_s = time.perf_counter() - self._busy_until
        if pause_s > _IDLE_S:
            time_us = measure(WAKING_WARMUP_S if pause_s > _ASLEEP_S else COLD_WARMUP_S)
        else:
            time_us = measure(WARMUP_S)
            if time_us > _HEAVY_US:
                time_us = measure(HEAVY_WARMUP_S - WARMUP_S)
        self._busy_until = time.perf_counter()
        return time_us
