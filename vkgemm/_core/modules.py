"""The SPIR-V that ships in the package, and the layouts that build_shaders.py read from it."""

import hashlib
import io
import json
import tarfile
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any

own_modules: dict[
    str, tuple[bytes, dict[str, Any]]
] = {}  # those of users' kernels, each with an entry as in the manifest


def _read(name: str) -> bytes:
    return files("vkgemm").joinpath("_spirv").joinpath(name).read_bytes()


def parse_manifest(text: bytes) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for name, entry in json.loads(text).items():
        entries[name] = entries.get(entry.pop("like", name), {}) | entry
    return entries


@cache
def manifest() -> dict[str, Any]:
    return parse_manifest(_read("manifest.json"))


def interface(module: str) -> dict[str, Any]:
    return own_modules[module][1] if module in own_modules else dict(manifest()[module])


def archive_of(module: str) -> str:
    """A kernel's variants are much alike, so together they compress to under half the size. Small kernels gain too."""
    kernel = module.partition(".")[0]
    family = kernel.partition("_")[0]
    if family in ("matmul", "matvec", "pack", "unpack"):  # which have a variant for each format
        return f"{kernel}.tar.xz"
    return f"{family if family in ('attention', 'integer') else 'small'}.tar.xz"


@lru_cache(maxsize=32)
def spirv(module: str) -> bytes:
    with tarfile.open(fileobj=io.BytesIO(_read(archive_of(module))), mode="r:xz") as archive:
        member = archive.extractfile(next(member for member in archive if member.name == module))
        assert member
        return member.read()


@cache
def shader_hash() -> str:
    """Changes whenever any module does."""
    return hashlib.sha256("".join(entry["spirv"] for entry in manifest().values()).encode()).hexdigest()[:16]
