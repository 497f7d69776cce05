"""Checkpoints as ordinary transformers models on "vk". docs/models.md describes it."""

import vkgemm.torch  # noqa: F401  (first, since it says what to install)
from vkgemm.transformers._loading.load import load
from vkgemm.transformers._serving.batching import serve_batches

__all__ = ["load"]

serve_batches()
