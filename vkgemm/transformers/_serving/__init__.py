"""Continuous batching: the engine behind `generate_batch` and the server."""
