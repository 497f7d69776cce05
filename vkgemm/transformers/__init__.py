"""Checkpoints as ordinary transformers models on "vk". docs/models.md describes it."""

import vkgemm.torch  # noqa: F401  (first, since it says what to install)
from vkgemm.transformers._batching import serve_batches
from vkgemm.transformers._load import load
from vkgemm.transformers._stop_check import overlap_steps

__all__ = ["load"]

overlap_steps()
serve_batches()
