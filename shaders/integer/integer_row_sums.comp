#version 460
// The sum of each int8 row, with its block scales: a float, and the power of two that it lacks.
// A workgroup does one row, which is zero up to a multiple of 16.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"
#include "matmul/scales.glsl"

layout(push_constant) uniform Arguments {
    Address x, scales, sums;
    uint rows, k, xStride;
} p;

shared float threadSums[THREADS];

void main() {
    uint row = groupIndex(), me = gl_LocalInvocationIndex;
    if (row >= p.rows) return;
    float total = 0;
    // Scales that are large at the start of the row may add up to more than float32 holds.
    int shift = abs(blockScale(p.scales, X_SCALING, row, 0, p.k)) > 1e19 ? 64 : 0;
    for (uint at = 16 * me; at < p.k; at += 16 * THREADS) {
        ivec4 words = ivec4(Words4(rowAddress(p.x, row, p.xStride, I8)).at[at / 16]), sums = ivec4(0);
        UNROLL for (int bit = 0; bit < 32; bit += 8) sums += bitfieldExtract(words, bit, 8);
        float scale = unscale(blockScale(p.scales, X_SCALING, row, at, p.k), -shift);
        total += float(sums.x + sums.y + sums.z + sums.w) * scale;
    }
    UNROLL for (uint span = THREADS / 2; span > 0; span /= 2) {
        if (me >= span && me < 2 * span) threadSums[me] = total;
        barrier();
        if (me < span) total += threadSums[me + span];
    }
    if (me == 0) Words2Out(p.sums).at[row] = uvec2(floatBitsToUint(total), shift);
}
