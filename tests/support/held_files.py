"""Tells whether this process holds a file, as Windows would when asked to delete it."""

import os
import sys
from pathlib import Path

import pytest


def is_held(path):
    if sys.platform == "win32":
        aside = path.with_name("aside")
        try:
            path.rename(aside)
        except PermissionError:
            return True
        aside.rename(path)
        return False
    if sys.platform != "linux":
        pytest.skip("only Windows and Linux tell which files are held")
    name, opened = os.path.realpath(path), map(os.path.realpath, Path("/proc/self/fd").iterdir())
    return name in opened or name in Path("/proc/self/maps").read_text()
