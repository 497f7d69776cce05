"""Warnings that point at the user's own line."""

import inspect
import traceback
import warnings
from itertools import takewhile


def warn(message: str) -> None:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    ours = takewhile(lambda frame: frame.f_globals.get("__name__", "").startswith("vkgemm."), frames)
    warnings.warn(message, RuntimeWarning, sum(1 for _ in ours) + 1)
