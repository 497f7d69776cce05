"""The runner of a model's steps, sampling, and conversations."""
