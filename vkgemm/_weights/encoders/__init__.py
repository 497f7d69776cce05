"""Encoders for the GGUF formats that the `gguf` package only decodes, and for weights that are on a device."""

from vkgemm._weights.encoders.formats import DEVICE_ENCODERS, ENCODERS

__all__ = ["DEVICE_ENCODERS", "ENCODERS"]
