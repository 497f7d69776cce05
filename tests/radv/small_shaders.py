"""Shaders of a line or two, whose answers NumPy knows. If one of these fails, the fault is the emulator's."""

import struct
import subprocess
from functools import partial
from unittest.mock import patch

import numpy as np

from vkgemm._conformance import Case
from vkgemm._conformance.expect import expect
from vkgemm._core import modules

TEMPLATE = """#version 460
#extension GL_EXT_buffer_reference2 : require
#extension GL_EXT_shader_explicit_arithmetic_types : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_shuffle : require
#define Matrix(type, use) coopmat<type, gl_ScopeSubgroup, 16, 16, gl_MatrixUse##use>
layout(local_size_x_id = 0) in;
layout(buffer_reference) buffer Halves { float16_t at[]; };
layout(buffer_reference) buffer Floats { float at[]; };
layout(buffer_reference) buffer Words { uint at[]; };
layout(push_constant) uniform Arguments { Halves x; Floats y; };
shared float16_t kept[64];
void main() { uint i = gl_LocalInvocationIndex; float value = x.at[i]; %s }
"""
X = np.random.default_rng(0).integers(-8, 9, 512).astype(np.float16)
PRODUCT = """Matrix(float16_t, A) a; Matrix(float16_t, B) b;
coopMatLoad(a, x.at, 0, 16, 0); coopMatLoad(b, x.at, 256, 16, 0);
coopMatStore(coopMatMulAdd(a, b, coopMatMulAdd(a, b, Matrix(float, Accumulator)(1))), y.at, 0, 16, 0);"""
# The body, and its answer from the lanes' values and numbers.
SHADERS = {
    "matrices": (PRODUCT, lambda x, i: 2 * np.matmul(*X.astype(float).reshape(2, 16, 16)).ravel() + 1),
    "mixed-fma": ("y.at[i] = fma(value, 0.5, 1.0);", lambda x, i: x / 2 + 1),
    "shuffles": (
        "y.at[i] = subgroupShuffleXor(value, 1) + subgroupShuffleXor(value, 16);",
        lambda x, i: x[i ^ 1] + x[i ^ 16],
    ),
    "any-shuffle": (
        "y.at[i] = subgroupShuffle(value, uint(float(x.at[i + 64]) + 8) + i % 2 * 15);",
        lambda x, i: x[X[i + 64].astype(int) + 8 + i % 2 * 15],
    ),
    "sums": ("y.at[i] = subgroupAdd(value);", lambda x, i: x * 0 + x.sum()),
    "selection": ("y.at[i] = value > 0 ? -value : float(i);", lambda x, i: np.where(x > 0, -x, i)),
    "atomic-result": (
        "y.at[i] = atomicAdd(Words(x).at[i], uint(value > 99)) & 0xFFFF;",
        lambda x, i: X.view(np.uint16)[2 * i],
    ),
    "shared-halves": ("kept[i] = x.at[i]; barrier(); y.at[i] = kept[i ^ 3];", lambda x, i: x[i ^ 3]),
}


def cases(dispatch):
    """`dispatch` runs a pipeline, given its arguments and grid."""
    return [Case("emulator", "F32", name, partial(_run, dispatch, *shader)) for name, shader in SHADERS.items()]


def _run(dispatch, body, answer, device):
    command = ("glslc", "--target-env=vulkan1.3", "-fshader-stage=compute", "-", "-o", "-")
    module, lanes = subprocess.check_output(command, input=(TEMPLATE % body).encode()), device.caps.subgroup_size
    with patch.object(modules, "spirv", lambda _: module):
        pipeline = device._executor.context.pipelines._compile("a small shader", {0: lanes}, lanes, False, 0)
    y, expected = np.zeros(256, np.float32), answer(X[:lanes].astype(float), np.arange(lanes))
    dispatch(pipeline, struct.pack("2Q", X.ctypes.data, y.ctypes.data), (1, 1, 1))
    wrong = np.flatnonzero(y[: len(expected)] != expected)
    expect(not len(wrong), f"elements {wrong} are {y[wrong]}, not {expected[wrong]}")
    return 0.0
