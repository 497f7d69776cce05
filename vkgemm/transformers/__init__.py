"""Checkpoints as ordinary transformers models on "vk". docs/models.md describes it."""

import vkgemm.torch  # noqa: F401  (first, since it says what to install)
from vkgemm.transformers._compat import version as _version  # noqa: F401  (likewise)
from vkgemm.transformers._compat.trainer import serve_trainer as _serve_trainer
from vkgemm.transformers._loading.load import load
from vkgemm.transformers._serving.batching import serve_batches as _serve_batches
from vkgemm.transformers._training.saving import serve_saving as _serve_saving

__all__ = ["load"]

_serve_batches()
_serve_saving()
_serve_trainer()
