"""The error for a checkpoint that is sound, but that vkgemm cannot run."""

from vkgemm._core.errors import UnsupportedError


class UnsupportedCheckpointError(UnsupportedError, ValueError):
    """Also a `ValueError`, as every other refusal of a file is."""
