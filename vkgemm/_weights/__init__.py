"""Weights on the host: their formats, encoders and files."""
