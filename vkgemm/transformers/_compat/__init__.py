"""Every name of transformers that is not public, and every patch of it. Each module has a contract test."""
