"""Continuous batching and the server, on transformers' scheduler."""
