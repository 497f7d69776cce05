"""diffusers' pipelines on "vk", with quantized weights. docs/images.md describes it."""

import vkgemm.transformers  # noqa: F401  (first, since it says what to install)
from vkgemm.diffusers._load import load

__all__ = ["load"]
