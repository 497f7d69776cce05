#!/usr/bin/env python3
"""Compile shaders/ into vkgemm/_spirv: one compressed module for each kernel variant, and their manifest.

Needs glslc (shaderc 2025.3 or later) and spirv-val on PATH. Only modules whose sources changed are rebuilt, and a
file is rewritten only if its SPIR-V changed, which keeps the churn in git low.
"""

import argparse
import functools
import hashlib
import json
import lzma
import os
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from vkgemm._formats import FORMATS, Codebook, Format
from vkgemm._runtime.modules import parse_manifest

ROOT = Path(__file__).resolve().parent
SHADERS = ROOT / "shaders"
OUTPUT = ROOT / "vkgemm" / "_spirv"
MANIFEST = OUTPUT / "manifest.json"
MATRIX_DEFINES = ("HALF_MATH", "MATRICES", "SUBGROUPS")


class BuildError(Exception):
    pass


@dataclass(frozen=True)
class Kernel:
    name: str
    defines: tuple[str, ...] = ()
    dense: bool = False  # a variant for dense weights
    quantized: bool = False  # a variant for each format
    half_sums: bool = False  # each variant again, with float16 accumulators
    target: str = "vulkan1.2"


KERNELS = (
    Kernel("copy"),
    Kernel("sum_splits"),
    Kernel("route_experts"),
    Kernel("weigh_experts"),
    Kernel("narrow_rows", ("SUBGROUPS",), half_sums=True),
    Kernel("find_lanes", MATRIX_DEFINES, half_sums=True),
    Kernel("check_lanes", MATRIX_DEFINES, half_sums=True),
    Kernel("ceiling_read"),
    Kernel("ceiling_float"),
    Kernel("ceiling_matrix", MATRIX_DEFINES),
    Kernel("pack", quantized=True),
    Kernel("unpack", quantized=True),
    Kernel("matvec", ("SUBGROUPS",), dense=True, quantized=True),
    Kernel("matmul_plain", dense=True, quantized=True),
    Kernel("matmul_coopmat", MATRIX_DEFINES, dense=True, quantized=True, half_sums=True),
    Kernel("matmul_direct", MATRIX_DEFINES, dense=True, quantized=True, half_sums=True),
    Kernel("matmul_coopmat2", MATRIX_DEFINES, dense=True, quantized=True, half_sums=True, target="vulkan1.3"),
    Kernel("attention_plain"),
    Kernel("attention_coopmat", MATRIX_DEFINES),
    Kernel("attention_direct", MATRIX_DEFINES),
    Kernel("attention_coopmat2", MATRIX_DEFINES, target="vulkan1.3"),
    Kernel("attention_merge"),
    Kernel("merge_two"),
    Kernel("kv_append"),
    Kernel("kv_advance"),
)


@dataclass(frozen=True)
class Variant:
    name: str
    kernel: Kernel
    defines: tuple[str, ...]
    format_file: Path | None
    codebook: Codebook | None = None

    def source_hash(self) -> str:
        digest = hashlib.sha256(repr((self.defines, self.kernel.target)).encode())
        for path in self._sources(SHADERS / f"{self.kernel.name}.comp"):
            digest.update(path.read_text(encoding="utf-8").encode())
        if self.codebook:
            digest.update(codebook_source(self.codebook).encode())
        return digest.hexdigest()[:16]

    def _sources(self, path: Path) -> Iterator[Path]:
        yield path
        for name in re.findall(r'^#include "(.+)"', path.read_text(encoding="utf-8"), re.MULTILINE):
            included = self.format_file if name == "format.glsl" else path.parent / name
            if included:
                yield from self._sources(included)


@functools.cache
def codebook_source(codebook: Codebook) -> str:
    """GLSL that fills a format's table with a grid of the `gguf` package."""
    decoder = getattr(gguf.quants, codebook.grid)
    decoder.init_grid()
    shifts = [first + half for first in codebook.pair_bits for half in (0, 16)]
    values = decoder.grid.astype(np.int64).reshape(-1, len(shifts)) - codebook.base
    words = ", ".join(f"{word:#x}u" for word in np.bitwise_or.reduce(values << shifts, axis=1))
    return f"const uint CODEBOOK[TABLE_WORDS] = {{{words}}};\nuint tableWord(uint i) {{ return CODEBOOK[i]; }}\n"


def format_defines(row: Format) -> tuple[str, ...]:
    fields = ("block_weights", "gguf_bytes", "low_bytes", "high_bytes", "side_bytes", "block_bytes", "table_words")
    return tuple(f"{field.upper()}={getattr(row, field)}" for field in fields)


def variants() -> Iterator[Variant]:
    for kernel in KERNELS:
        weights: list[tuple[str, tuple[str, ...], Path | None, Codebook | None]] = []
        if kernel.dense:
            weights.append((".dense", ("DENSE",), None, None))
        if kernel.quantized:
            for name, row in FORMATS.items():
                file = SHADERS / "formats" / f"{name.lower()}.glsl"
                weights.append((f".{name.lower()}", format_defines(row), file, row.codebook))
        for suffix, defines, format_file, codebook in weights or [("", (), None, None)]:
            yield Variant(kernel.name + suffix, kernel, kernel.defines + defines, format_file, codebook)
            if kernel.half_sums:
                yield Variant(
                    f"{kernel.name}{suffix}.half",
                    kernel,
                    (*kernel.defines, *defines, "HALF_SUMS"),
                    format_file,
                    codebook,
                )


def run_tool(*command: str | Path) -> None:
    if shutil.which(command[0]) is None:
        raise BuildError(f"{command[0]} is not on PATH: install shaderc and spirv-tools")
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise BuildError(result.stderr or result.stdout)


def compile_variant(variant: Variant, shaders: Path = SHADERS) -> bytes:
    """Unoptimised, because drivers optimise after specialization anyway and the manifest needs the names."""
    with tempfile.TemporaryDirectory() as folder:
        if variant.format_file:
            files = [f"formats/{variant.format_file.name}"]
            if variant.codebook:
                Path(folder, "codebook.glsl").write_text(codebook_source(variant.codebook))
                files.append("codebook.glsl")
            Path(folder, "format.glsl").write_text("".join(f'#include "{file}"\n' for file in files))
        module, target = Path(folder, "module.spv"), variant.kernel.target
        defines = [f"-D{define}" for define in variant.defines]
        source = shaders / f"{variant.kernel.name}.comp"
        try:
            includes = ("-I", folder, "-I", shaders)
            run_tool("glslc", f"--target-env={target}", "-Werror", *includes, *defines, source, "-o", module)
            run_tool("spirv-val", "--target-env", target, module)
        except BuildError as error:
            raise BuildError(f"{variant.name}: {error}") from None
        return module.read_bytes()


OP_NAME, OP_MEMBER_NAME, OP_DECORATE, OP_MEMBER_DECORATE = 5, 6, 71, 72
OP_TYPE_INT, OP_TYPE_FLOAT, OP_TYPE_VECTOR, OP_TYPE_STRUCT = 21, 22, 23, 30
SPEC_ID, OFFSET = 1, 35
HEADER_WORDS = 5


def instructions(module: bytes) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Each instruction's opcode, and all its words."""
    words, at = struct.unpack(f"<{len(module) // 4}I", module), HEADER_WORDS
    while at < len(words):
        yield words[at] & 0xFFFF, words[at : at + (words[at] >> 16)]
        at += words[at] >> 16


def without_names(module: bytes) -> bytes:
    """They are a fifth of the compressed size, and only the manifest needs them."""
    kept = [word for opcode, words in instructions(module) if opcode not in (OP_NAME, OP_MEMBER_NAME) for word in words]
    return module[: 4 * HEADER_WORDS] + struct.pack(f"<{len(kept)}I", *kept)


def reflect(module: bytes) -> dict[str, Any]:
    """The constants' ids and the arguments' layout. The host packs by these, so the shader is their one definition."""
    operands: defaultdict[int, list[tuple[int, ...]]] = defaultdict(list)
    for opcode, words in instructions(module):
        operands[opcode].append(words[1:])

    def text(packed: tuple[int, ...]) -> str:
        return struct.pack(f"<{len(packed)}I", *packed).split(b"\0")[0].decode()

    names = {o[0]: text(o[1:]) for o in operands[OP_NAME]}
    codes = {o[0]: "Q" if o[1] == 64 else "i" if o[2] else "I" for o in operands[OP_TYPE_INT]}
    codes |= {o[0]: "f" for o in operands[OP_TYPE_FLOAT]}
    codes |= {o[0]: f"{o[2]}{codes[o[1]]}" for o in operands[OP_TYPE_VECTOR] if o[1] in codes}

    def members_of(struct_name: str) -> dict[str, list[Any]]:
        block, *kinds = next((o for o in operands[OP_TYPE_STRUCT] if names.get(o[0]) == struct_name), (0,))
        members = {o[1]: text(o[2:]) for o in operands[OP_MEMBER_NAME] if o[0] == block}
        offsets = {o[1]: o[3] for o in operands[OP_MEMBER_DECORATE] if o[0] == block and o[2] == OFFSET}
        return {members[i]: [offsets[i], codes[kind]] for i, kind in enumerate(kinds)}

    constants = {names[o[0]]: o[2] for o in operands[OP_DECORATE] if o[1] == SPEC_ID and o[2] != 0}
    table = members_of("Table")  # for a kernel with more arguments than push constants can hold
    return {"constants": constants, "arguments": members_of("Arguments")} | ({"table": table} if table else {})


def module_path(name: str) -> Path:
    return OUTPUT / f"{name}.spv.xz"


def stored_hash(name: str) -> str | None:
    try:
        return hashlib.sha256(lzma.decompress(module_path(name).read_bytes())).hexdigest()[:16]
    except (OSError, lzma.LZMAError):
        return None


def build(variant: Variant) -> dict[str, Any]:
    named = compile_variant(variant)
    module = without_names(named)
    module_hash = hashlib.sha256(module).hexdigest()[:16]
    if module_hash != stored_hash(variant.name):
        module_path(variant.name).write_bytes(lzma.compress(module))
    return {"source": variant.source_hash(), "spirv": module_hash, **reflect(named)}


def write_manifest(entries: dict[str, Any]) -> None:
    """A line for each module. Most of a kernel's variants have one interface, which only the first spells out."""
    lines, first_with = [], dict[str, str]()
    for name in sorted(entries):
        hashes = {key: entries[name][key] for key in ("source", "spirv")}
        interface = {key: value for key, value in entries[name].items() if key not in hashes}
        twin = first_with.setdefault(json.dumps(interface), name)
        entry = hashes | (interface if twin == name else {"like": twin})
        lines.append(f"{json.dumps(name)}: {json.dumps(entry, separators=(',', ':'))}")
    MANIFEST.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing, and fail if any module is stale")
    parser.add_argument("--only", default="", metavar="REGEX", help="build only the modules whose names match")
    options = parser.parse_args()

    wanted = {variant.name: variant for variant in variants()}
    entries = parse_manifest(MANIFEST.read_bytes()) if MANIFEST.exists() else {}
    stale = [
        variant
        for name, variant in wanted.items()
        if name not in entries
        or (entries[name]["source"], entries[name]["spirv"]) != (variant.source_hash(), stored_hash(name))
    ]
    stored = {path.name.removesuffix(".spv.xz") for path in OUTPUT.glob("*.spv.xz")}
    orphans = sorted((stored | set(entries)) - set(wanted))
    if options.check:
        for name in [variant.name for variant in stale] + orphans:
            print(f"stale: {name}")
        print("run build_shaders.py" if stale or orphans else f"{len(wanted)} modules are up to date")
        return 1 if stale or orphans else 0

    OUTPUT.mkdir(exist_ok=True)
    for name in orphans:
        module_path(name).unlink(missing_ok=True)
        entries.pop(name, None)
    stale = [variant for variant in stale if re.search(options.only, variant.name)]
    try:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for variant, entry in zip(stale, pool.map(build, stale), strict=True):
                entries[variant.name] = entry
    except BuildError as error:
        print(error, file=sys.stderr)
        return 1
    finally:
        write_manifest(entries)
    print(f"built {len(stale)} of {len(wanted)} modules")
    return 0


if __name__ == "__main__":
    sys.exit(main())
