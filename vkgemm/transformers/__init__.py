"""Checkpoints as ordinary transformers models on "vk". docs/models.md describes it."""

import vkgemm.torch  # noqa: F401  (first, since it says what to install)
from vkgemm.transformers._compat import version as _version  # noqa: F401  (likewise)
from vkgemm.transformers._loading.load import load
from vkgemm.transformers._serving.batching import serve_batches as _serve_batches

__all__ = ["load"]

_serve_batches()
