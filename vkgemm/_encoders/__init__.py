"""Encoders for the GGUF formats that the `gguf` package only decodes."""

from vkgemm._encoders.formats import ENCODERS

__all__ = ["ENCODERS"]
