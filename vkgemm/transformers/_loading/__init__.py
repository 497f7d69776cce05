"""Checkpoints into models: their tensors, their placement and the memory budget."""
