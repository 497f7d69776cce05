"""Reading GGUF files.

`gguf.GGUFReader` takes seconds over a large vocabulary, believes any count that a damaged file gives it, and reads
one shard of a split model as if it were the whole. Hence a parser of our own.
"""

from vkgemm._weights.gguf.model import GGUFModel, load_gguf

__all__ = ["GGUFModel", "load_gguf"]
