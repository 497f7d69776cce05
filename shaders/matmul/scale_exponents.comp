#version 460
// The exponent (lib/exponents.glsl) of each row of float8 weights: that of the most that its block scales allow.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"
#include "matmul/scales.glsl"

layout(push_constant) uniform Arguments {
    Address scales, exponents;
    uint rows, k;
    uint typePower;  // the exponent of the type's largest value
} p;

void main() {
    uint row = groupIndex() * THREADS + gl_LocalInvocationIndex, exponent = 0;
    if (row >= p.rows) return;
    for (uint at = 0; at < p.k; at += SCALE_BLOCK)
        exponent = max(exponent, exponentOf(blockScale(p.scales, W_SCALING, row, at, p.k)));
    storeField(p.exponents, row, 1, uvec4(min(exponent + p.typePower, 255)));
}
