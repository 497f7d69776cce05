"""Checkpoints as ordinary transformers models on "vk". docs/models.md describes it."""
