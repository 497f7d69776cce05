#!/usr/bin/env python3
"""Compile shaders/ into vkgemm/_spirv: an archive of each kernel's variants, and their manifest.

Needs glslc (shaderc 2025.3 or later), spirv-val and spirv-opt on PATH. Only modules whose sources changed are rebuilt,
and an archive is rewritten only if its SPIR-V changed, which keeps the churn in git low.
"""

import argparse
import functools
import hashlib
import io
import json
import lzma
import os
import re
import shutil
import struct
import subprocess
import sys
import tarfile
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from vkgemm._core.modules import archive_of, parse_manifest
from vkgemm._core.spirv import (
    HEADER_WORDS,
    OFFSET,
    OP_DECORATE,
    OP_MEMBER_DECORATE,
    OP_MEMBER_NAME,
    OP_NAME,
    OP_TYPE_FLOAT,
    OP_TYPE_INT,
    OP_TYPE_STRUCT,
    OP_TYPE_VECTOR,
    SPEC_ID,
    instructions,
    text,
)
from vkgemm._weights.formats import FORMATS, Codebook, Format

ROOT = Path(__file__).resolve().parent
SHADERS = ROOT / "shaders"
OUTPUT = ROOT / "vkgemm" / "_spirv"
MANIFEST = OUTPUT / "manifest.json"
MATRIX_DEFINES = ("HALF_MATH", "MATRICES", "SUBGROUPS")
OWNING_B = (*MATRIX_DEFINES, "OWNS_B", "FOR_AMD_OR_INTEL")  # for their lane orders (shaders/lanes/lanes.glsl)
FACTORED = ("SUBGROUPS", "HALF_MATH", "FACTORED", "FOR_AMD_OR_INTEL")
TWIN_DEFINES = {"half": "HALF_SUMS", "dot": "DOT_PRODUCTS"}


class BuildError(Exception):
    pass


@dataclass(frozen=True)
class Kernel:
    name: str
    defines: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()  # a variant for each of these kinds of weights, from WEIGHTS
    twin: str | None = None  # each variant again, with this key of TWIN_DEFINES
    target: str = "vulkan1.2"
    suffix: str = ""  # tells its modules from those of the same file with other defines
    stem: str = ""  # of its file, if that is another kernel's

    def file(self, shaders: Path) -> Path:
        (path,) = shaders.glob(f"*/{self.stem or self.name}.comp")
        return path


@dataclass(frozen=True)
class Weights:
    defines: tuple[str, ...] = ()
    format_file: Path | None = None
    codebook: Codebook | None = None


def format_weights(row: Format) -> Weights:
    fields = ("block_weights", "gguf_bytes", "low_bytes", "high_bytes", "side_bytes", "block_bytes", "table_words")
    sizes = {field.upper(): getattr(row, field) for field in fields}
    if row.constants:
        sizes = {name: size for name, size in sizes.items() if name not in (*row.constants, "GGUF_BYTES")}
    defines = tuple(f"{name}={size}" for name, size in sizes.items())
    return Weights(defines, Path("formats", f"{row.source}.glsl"), row.codebook)


QUANTIZED = tuple(dict.fromkeys(row.source for row in FORMATS.values()))
WEIGHTS = {row.source: format_weights(row) for row in FORMATS.values()} | {
    "dense": Weights(("DENSE",)),
    "float8": Weights(("FLOAT8", "SCALED")),
    "bytes": Weights(("SCALED", "DENSE")),
    "codes": Weights(("SCALED", "TWO_BITS", *format_weights(FORMATS["INT2_ROW"]).defines), Path("formats/int2.glsl")),
}
FLOATS, INTEGERS = ("dense", *QUANTIZED), ("bytes", "codes")

KERNELS: tuple[Kernel, ...] = (
    Kernel("copy", ("FLOAT8",)),
    Kernel("transpose"),
    Kernel("sum_splits"),
    Kernel("sum_splits", ("PATCHES",), suffix="patches"),
    Kernel("route_experts"),
    Kernel("weigh_experts"),
    Kernel("narrow_rows", ("SUBGROUPS", "FLOAT8"), twin="half"),
    Kernel("narrow_rows", ("SUBGROUPS", "FLOAT8", "SHORT_SUMS"), suffix="short"),
    Kernel("narrow_rows", ("SUBGROUPS", "BYTES"), suffix="bytes"),
    Kernel("narrow_weighed", ("SUBGROUPS",)),
    Kernel("find_lanes", MATRIX_DEFINES, twin="half"),
    Kernel("ceiling_read"),
    Kernel("ceiling_float"),
    Kernel("ceiling_matrix", MATRIX_DEFINES),
    Kernel("pack", (), QUANTIZED),
    Kernel("unpack", (), QUANTIZED),
    Kernel("matvec", ("SUBGROUPS",), (*FLOATS, "float8")),
    Kernel("matvec", ("SUBGROUPS", "TAKES_PROLOGUE"), ("dense",), suffix="prologue"),
    Kernel("matvec", FACTORED, tuple(source for source in QUANTIZED if source != "nf4"), suffix="factored"),
    Kernel("matmul_plain", (), (*FLOATS, "float8")),
    Kernel("matmul_packed", ("HALF_MATH", "SHORT_SUMS"), FLOATS),
    Kernel("matmul_bytes", ("DOT_PRODUCTS",), QUANTIZED),
    Kernel("matmul_coopmat", MATRIX_DEFINES, FLOATS, "half"),
    Kernel("matmul_direct", MATRIX_DEFINES, FLOATS, "half"),
    Kernel("matmul_strided", MATRIX_DEFINES, FLOATS),
    Kernel("matmul_bfloat", (*MATRIX_DEFINES, "BFLOAT"), ("dense",), stem="matmul_strided"),
    Kernel("matmul_split", MATRIX_DEFINES, ("dense",)),
    Kernel("matmul_coopmat2", MATRIX_DEFINES, FLOATS, "half", "vulkan1.3"),
    Kernel("matmul_workgroup", MATRIX_DEFINES, FLOATS, "half", "vulkan1.3"),
    Kernel("matmul_workgroup", MATRIX_DEFINES, ("float8",), target="vulkan1.3"),
    Kernel("matmul_coopmat", MATRIX_DEFINES, ("float8",)),
    Kernel("matmul_direct", MATRIX_DEFINES, ("float8",)),
    Kernel("matmul_direct", OWNING_B, FLOATS, "half", suffix="b"),
    Kernel("matmul_direct", OWNING_B, ("float8",), suffix="b"),
    Kernel("matmul_coopmat2", MATRIX_DEFINES, ("float8",), target="vulkan1.3"),
    Kernel("integer_matvec", ("SUBGROUPS",), INTEGERS, "dot"),
    Kernel("integer_plain", (), INTEGERS, "dot"),
    Kernel("integer_coopmat", MATRIX_DEFINES, INTEGERS),
    Kernel("integer_coopmat2", MATRIX_DEFINES, INTEGERS, target="vulkan1.3"),
    Kernel("integer_finish", (), INTEGERS),
    Kernel("integer_row_sums"),
    Kernel("scale_exponents"),
    Kernel("attention_plain"),
    Kernel("attention_plain", ("FOR_AMD_OR_INTEL",), suffix="loops"),
    Kernel("attention_coopmat", MATRIX_DEFINES),
    Kernel("attention_coopmat", (*MATRIX_DEFINES, "FOR_AMD_OR_INTEL"), suffix="loops"),
    Kernel("attention_direct", MATRIX_DEFINES),
    Kernel("attention_direct", OWNING_B, suffix="b"),
    Kernel("attention_coopmat2", MATRIX_DEFINES, target="vulkan1.3"),
    Kernel("attention_step", ("SUBGROUPS",)),
    Kernel("attention_backward", MATRIX_DEFINES),
    Kernel("attention_backward_bfloat", (*MATRIX_DEFINES, "BFLOAT"), stem="attention_backward"),
    Kernel("mask_ranges"),
    Kernel("attention_schedule"),
    Kernel("attention_merge"),
    Kernel("merge_two"),
    Kernel("kv_append"),
    Kernel("kv_advance"),
    Kernel("delta_rule"),
    Kernel("delta_backward"),
    Kernel("delta_split", MATRIX_DEFINES),
    Kernel("delta_solve", MATRIX_DEFINES),
    Kernel("delta_chunks", MATRIX_DEFINES),
    Kernel("delta_gates"),
    Kernel("delta_step"),
    Kernel("selective_scan"),
    Kernel("gated_norm"),
    Kernel("causal_conv"),
    Kernel("elementwise"),
    Kernel("gather_rows"),
    Kernel("rms_norm"),
    Kernel("rope"),
    Kernel("rotate"),
    Kernel("top_keys"),
    Kernel("router"),
    Kernel("penalize"),
    Kernel("sample"),
    Kernel("adamw"),
    *(Kernel("chain", ("FLOAT8", f"MOST_STEPS={steps}"), suffix=str(steps)) for steps in (1, 4, 16)),
    *(Kernel("chain", ("SIMPLE", f"MOST_STEPS={steps}"), suffix=f"simple{steps}") for steps in (1, 4, 16)),
    *(Kernel("chain", ("SIMPLE", "GATES", f"MOST_STEPS={steps}"), suffix=f"gates{steps}") for steps in (8, 16)),
    Kernel("indexed"),
    Kernel("reduce"),
    Kernel("reduce", ("PRODUCTS",), suffix="products"),
    Kernel("scan"),
    Kernel("softmax"),
    Kernel("layer_norm"),
    Kernel("layer_norm", ("STATISTICS",), suffix="statistics"),
    Kernel("norm_backward", ("STATISTICS", "BACKWARD")),
    Kernel("group_norm"),
    Kernel("sort"),
    Kernel("slide"),
    Kernel("unpool"),
    Kernel("resize"),
)
CONVOLVING = ("matmul_plain", "matmul_packed", "matmul_strided", "matmul_bfloat", "matmul_split", "matmul_workgroup")
KERNELS += tuple(
    replace(kernel, defines=(*kernel.defines, "PATCHES"), sources=("dense",), twin=None, suffix="patches")
    for kernel in KERNELS
    if kernel.name in CONVOLVING and "dense" in kernel.sources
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
        for path in self._sources(self.kernel.file(SHADERS)):
            digest.update(path.read_text(encoding="utf-8").encode())
        if self.codebook:
            digest.update(codebook_source(self.codebook).encode())
        return digest.hexdigest()[:16]

    def _sources(self, path: Path) -> Iterator[Path]:
        yield path
        for name in re.findall(r'^#include "(.+)"', path.read_text(encoding="utf-8"), re.MULTILINE):
            included = self.format_file and SHADERS / self.format_file if name == "format.glsl" else SHADERS / name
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


def variants() -> Iterator[Variant]:
    """Twins come last, so that reading a usual module decompresses little of its archive."""
    for is_twin in (False, True):
        for kernel in (kernel for kernel in KERNELS if kernel.twin or not is_twin):
            twin = kernel.twin if is_twin else None
            for source in kernel.sources or ("",):
                weights = WEIGHTS.get(source, Weights())
                defines = (*kernel.defines, *weights.defines, *([TWIN_DEFINES[twin]] if twin else []))
                name = ".".join(filter(None, (kernel.name, source, kernel.suffix, twin)))
                yield Variant(name, kernel, defines, weights.format_file, weights.codebook)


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
            files = [variant.format_file.as_posix()]
            if variant.codebook:
                Path(folder, "codebook.glsl").write_text(codebook_source(variant.codebook))
                files.append("codebook.glsl")
            Path(folder, "format.glsl").write_text("".join(f'#include "{file}"\n' for file in files))
        module, target = Path(folder, "module.spv"), variant.kernel.target
        defines = [f"-D{define}" for define in variant.defines]
        source = variant.kernel.file(shaders)
        try:
            includes = ("-I", folder, "-I", shaders)
            run_tool("glslc", f"--target-env={target}", "-Werror", *includes, *defines, source, "-o", module)
            run_tool("spirv-val", "--target-env", target, module)
        except BuildError as error:
            raise BuildError(f"{variant.name}: {error}") from None
        return module.read_bytes()


def without_names(module: bytes) -> bytes:
    """They are a fifth of the compressed size, and only the manifest needs them."""
    kept = [word for opcode, words in instructions(module) if opcode not in (OP_NAME, OP_MEMBER_NAME) for word in words]
    return module[: 4 * HEADER_WORDS] + struct.pack(f"<{len(kept)}I", *kept)


def with_canonical_ids(module: bytes) -> bytes:
    """Like code then has like ids in every variant, which saves a third of an archive."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "module.spv")
        path.write_bytes(module)
        run_tool("spirv-opt", "--canonicalize-ids", "--skip-validation", path, "-o", path)
        return path.read_bytes()


def reflect(module: bytes) -> dict[str, Any]:
    """The constants' ids and the arguments' layout. The host packs by these, so the shader is their one definition."""
    operands: defaultdict[int, list[tuple[int, ...]]] = defaultdict(list)
    for opcode, words in instructions(module):
        operands[opcode].append(words[1:])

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


def module_hash(module: bytes) -> str:
    return hashlib.sha256(module).hexdigest()[:16]


def read_archives() -> dict[str, bytes]:
    """Every stored module. A damaged archive counts as empty."""
    modules: dict[str, bytes] = {}
    for path in OUTPUT.glob("*.tar.xz"):
        with suppress(tarfile.TarError, lzma.LZMAError, EOFError), tarfile.open(path, "r:xz") as archive:
            modules |= {member.name: file.read() for member in archive if (file := archive.extractfile(member))}
    return modules


def write_archive(name: str, modules: dict[str, bytes]) -> None:
    with tarfile.open(OUTPUT / name, "w:xz") as archive:
        for module, code in modules.items():
            member = tarfile.TarInfo(module)
            member.size = len(code)
            archive.addfile(member, io.BytesIO(code))


def build(variant: Variant) -> tuple[bytes, dict[str, Any]]:
    named = compile_variant(variant)
    module = with_canonical_ids(without_names(named))
    return module, {"source": variant.source_hash(), "spirv": module_hash(module), **reflect(named)}


def write_manifest(entries: dict[str, Any]) -> None:
    """A line for each module. It leaves out the parts that it shares with an earlier one, which it is `like`."""
    lines, names = [], sorted(entries)
    for place, name in enumerate(names):
        whole = entries[name]
        kin = [each for each in names[:place] if entries[each].keys() == whole.keys()]
        options = [
            {key: whole[key] for key in whole if whole[key] != entries[each][key]} | {"like": each} for each in kin
        ]
        entry = min([whole, *options], key=lambda each: len(json.dumps(each)))
        lines.append(f"{json.dumps(name)}: {json.dumps(entry, separators=(',', ':'))}")
    MANIFEST.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing, and fail if any module is stale")
    parser.add_argument("--only", default="", metavar="REGEX", help="build only the modules whose names match")
    options = parser.parse_args()

    wanted = {variant.name: variant for variant in variants()}
    entries = parse_manifest(MANIFEST.read_bytes()) if MANIFEST.exists() else {}
    stored = read_archives()
    stale = [
        variant
        for name, variant in wanted.items()
        if name not in entries
        or (entries[name]["source"], entries[name]["spirv"])
        != (variant.source_hash(), module_hash(stored.get(name, b"")))
    ]
    archives = {archive_of(name) for name in wanted}
    strays = sorted(path.name for path in OUTPUT.glob("*.xz") if path.name not in archives)
    orphans = sorted({*stored, *entries} - set(wanted))
    if options.check:
        problems = [variant.name for variant in stale] + orphans + strays
        for name in problems:
            print(f"stale: {name}")
        print("run build_shaders.py" if problems else f"{len(wanted)} modules are up to date")
        return 1 if problems else 0

    stale = [variant for variant in stale if re.search(options.only, variant.name)]
    changed = {archive_of(name) for name in orphans} & archives
    changed |= {name for name in archives if not (OUTPUT / name).exists()}
    try:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for variant, (module, entry) in zip(stale, pool.map(build, stale), strict=True):
                if module != stored.get(variant.name):
                    changed.add(archive_of(variant.name))
                stored[variant.name], entries[variant.name] = module, entry
    except BuildError as error:
        print(error, file=sys.stderr)
        return 1
    finally:
        OUTPUT.mkdir(exist_ok=True)
        for name in strays:
            (OUTPUT / name).unlink()
        for archive in changed:
            write_archive(archive, {n: stored[n] for n in wanted if n in stored and archive_of(n) == archive})
        write_manifest({name: entry for name, entry in entries.items() if name in wanted})
    print(f"built {len(stale)} of {len(wanted)} modules")
    return 0


if __name__ == "__main__":
    sys.exit(main())
