"""The cases of the general operations."""
