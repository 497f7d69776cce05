"""What scripts/test-windows cannot show."""

import os

import pytest

not_under_wine = pytest.mark.skipif(
    "WINELOADER" in os.environ,
    reason="under wine, a child's variables do not reach the host's Vulkan loader",
)
