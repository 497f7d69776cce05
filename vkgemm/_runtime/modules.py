"""The SPIR-V that ships in the package, and the layouts that build_shaders.py read from it."""

import hashlib
import json
import lzma
from functools import cache
from importlib.resources import files
from typing import Any


def _read(name: str) -> bytes:
    return files("vkgemm").joinpath("_spirv").joinpath(name).read_bytes()


def parse_manifest(text: bytes) -> dict[str, Any]:
    entries = json.loads(text)
    return {name: entries[entry.pop("like", name)] | entry for name, entry in entries.items()}


@cache
def manifest() -> dict[str, Any]:
    return parse_manifest(_read("manifest.json"))


def spirv(module: str) -> bytes:
    return lzma.decompress(_read(f"{module}.spv.xz"))


@cache
def shader_hash() -> str:
    """Changes whenever any module does."""
    return hashlib.sha256("".join(entry["spirv"] for entry in manifest().values()).encode()).hexdigest()[:16]
