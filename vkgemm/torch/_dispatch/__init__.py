"""How a call reaches its kernel: the registry, shape inference, the dispatch cache and the CPU fallback."""
