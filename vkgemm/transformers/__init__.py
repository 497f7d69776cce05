"""Checkpoints as ordinary transformers models on "vk". docs/models.md describes it."""

import vkgemm.torch  # noqa: F401  (first, since it says what to install)
from vkgemm.transformers._batching import serve_batches
from vkgemm.transformers._load import load

__all__ = ["load"]

serve_batches()
