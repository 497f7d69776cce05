"""Drivers that flush float16's subnormals, or assume finite numbers, made by rewriting the shaders."""

import dataclasses
import re
import shutil
import warnings

import ml_dtypes
import numpy as np
import pytest

import build_shaders
import vkgemm as vg
from vkgemm._core import modules
from vkgemm._core.float_controls import declarable
from vkgemm._oracle import reference, tolerances
from vkgemm._plan.paths import path_rejection
from vkgemm._weights.samples import random_weights

FLUSH = """
uint flushed(uint bits) {
    return bits & (0x80008000u | min(bits & 0x7C00u, 1) * 0xFFFFu | min(bits & 0x7C000000u, 1) * 0xFFFF0000u);
}
vec2 unpackFlushing(uint bits) { return unpackHalf2x16(flushed(bits)); }
uint packFlushing(vec2 values) { return flushed(packHalf2x16(values)); }
#define unpackHalf2x16 unpackFlushing
#define packHalf2x16 packFlushing
#ifdef HALF_MATH
f16vec2 halvesFlushing(uint bits) { return unpackFloat2x16(flushed(bits)); }
#define unpackFloat2x16 halvesFlushing
#endif
"""
FLUSHING_LOADS = {r"(uint ceilDiv\()": FLUSH + r"\1"}
FLUSHING_SUMS = {r"sum = (fma\(.*, sum\));": r"sum = unpackFloat2x16(packFloat2x16(\1));"}
FLUSHING_MATRICES = {
    r"W_WORDS\(words\) \(words\)\n": "W_WORDS(a) uvec4(flushed(a.x), flushed(a.y), flushed(a.z), flushed(a.w))\n",
    r"tiles\[at\] = (decodePiece.*);": r"for (int i = 0; i < 4; i++) tiles[at][i] = flushed(\1[i]);",
}
# What a compiler may do if it assumes that no number is infinite or NaN.
FAST_MATH = {r"uintBitsToFloat\(0x[7F]F[8C]00000u\)": "0.0", r"\bis(nan|inf)\(": "false && is\\1("}
RNG = np.random.default_rng(0)
X = RNG.standard_normal((3, 256), np.float32)


@pytest.fixture
def misbehaving(tmp_path, monkeypatch):
    if not shutil.which("glslc"):
        pytest.skip("needs glslc: run scripts/run --shader-tools pytest")
    monkeypatch.setenv("VKGEMM_CACHE_DIR", str(tmp_path))
    variants, opened = {variant.name: variant for variant in build_shaders.variants()}, []

    def open_device(rewrites, promises=()):
        shaders = shutil.copytree(build_shaders.SHADERS, tmp_path / "shaders")
        for path in shaders.glob("*/*.*"):
            for pattern, replacement in rewrites.items():
                path.write_text(re.sub(pattern, replacement, path.read_text()))
        opened.append(vg.Device())
        pipelines = opened[0]._executor.context.pipelines
        pipelines._caps = dataclasses.replace(pipelines._caps, float_controls=promises)
        monkeypatch.setattr(modules, "spirv", lambda name: build_shaders.compile_variant(variants[name], shaders))
        return opened[0]

    yield open_device
    for device in opened:
        device.close()


@pytest.mark.rare
def test_nothing_depends_on_subnormals_that_were_not_promised(misbehaving):
    device = misbehaving(FLUSHING_LOADS)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for format, size, paths in (
            ("MXFP4", 0.02, ("packed", "matvec")),
            ("NVFP4", 0.01, ("plain",)),
            ("Q4_K", 0.002, ("matvec",)),
            ("F16", 1e-5, ("packed", "plain")),
        ):
            w = random_weights(format, (9, 256), size=size)
            for path in (path for path in paths if not path_rejection(path, device.caps)):
                y = vg.linear(X, vg.asarray(w, device=device), path=path)
                assert reference.row_error(y, reference.linear(X, w)) < tolerances.PRODUCT, (format, path)
        halves = np.arange(-2048, 2048).astype(np.float32) * 2.0**-24
        assert np.array_equal(vg.asarray(halves, device=device).astype(np.float16).astype(np.float32), halves)
        eights = (np.arange(32) % 8 * 2.0**-9).astype(ml_dtypes.float8_e4m3fn)
        assert np.array_equal(vg.asarray(eights, device=device).astype(np.float32), eights.astype(np.float32))


@pytest.mark.parametrize(("path", "rewrites"), [("packed", FLUSHING_SUMS), ("coopmat", FLUSHING_MATRICES)])
def test_float16_arithmetic_that_flushes_is_found_out(misbehaving, path, rewrites):
    device = misbehaving(FLUSHING_LOADS | rewrites)
    device._caps = dataclasses.replace(device.caps, lane_orders=None)
    if reason := path_rejection(path, device.caps):
        pytest.skip(reason)
    with pytest.warns(RuntimeWarning, match=r"matmul_\w+ gave"), pytest.raises(vg.UnsupportedError):
        vg.linear(X, vg.asarray(X.astype(np.float16), device=device), path=path)


def test_a_broken_promise_is_found_out_even_on_the_plain_path(misbehaving, monkeypatch):
    device = misbehaving(FLUSHING_LOADS, promises=(("DenormPreserve", 16),))
    monkeypatch.setattr("vkgemm._runtime.pipelines.with_float_controls", lambda module, controls: module)
    with pytest.warns(RuntimeWarning, match="matmul_plain gave"), pytest.raises(vg.UnsupportedError, match="first-use"):
        vg.linear(X, vg.asarray(X, device=device), path="plain")


def test_masks_and_nan_survive_a_compiler_that_assumes_finite_numbers(misbehaving):
    device = misbehaving(FAST_MATH)
    q, k, v = RNG.standard_normal((3, 1, 1, 9, 8), np.float32)
    mask = np.arange(9) % 3 > 0
    out, lse = vg.attention(vg.asarray(q, device=device), k, v, mask=mask, causal=True, return_lse=True, path="plain")
    expected, _ = reference.attention(q, k, v, mask=mask, causal=True)
    assert reference.row_error(out, expected) < tolerances.ATTENTION
    assert lse.numpy()[0, 0, 0] == -np.inf
    assert np.isnan(vg.linear(-X * -np.nan, vg.asarray(X, device=device), activation="relu", path="plain")).all()


def test_a_driver_that_drops_the_mask_all_the_same_is_found_out(misbehaving):
    device = misbehaving(FAST_MATH | {r"#define MINUS_INFINITY .*": "#define MINUS_INFINITY 0.0"})
    q = vg.zeros((1, 1, 2, 8), device=device)
    with pytest.warns(RuntimeWarning, match="attention_plain gave"), pytest.raises(vg.UnsupportedError):
        vg.attention(q, q, q, path="plain")


@pytest.mark.parametrize(
    ("independence", "widths", "declared"),
    [
        (1, (16, 64), (16,)),
        (0, (16, 32), (32,)),
        (0, (16, 64), (16, 64)),
        (2, (16, 32), ()),
        (2, (16, 32, 64), (16, 32, 64)),
    ],
)
def test_widths_that_a_driver_ties_together_are_declared_together(independence, widths, declared):
    found = declarable({("DenormPreserve", width) for width in widths}, independence)
    assert tuple(width for _, width in found) == declared
