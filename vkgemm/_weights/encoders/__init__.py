"""Encoders for the GGUF formats that the `gguf` package only decodes."""

from vkgemm._weights.encoders.formats import ENCODERS

__all__ = ["ENCODERS"]
