#version 460
// The sum of each int8 row, with its block scales. A workgroup does one row, which is zero up to a multiple of 16.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/scales.glsl"

layout(push_constant) uniform Arguments {
    Address x, scales, sums;
    uint rows, k, xStride;
} p;

shared float threadSums[THREADS];

void main() {
    uint row = groupIndex(), me = gl_LocalInvocationIndex;
    if (row >= p.rows) return;
    float total = 0;
    for (uint at = 16 * me; at < p.k; at += 16 * THREADS) {
        ivec4 words = ivec4(Words4(rowAddress(p.x, row, p.xStride, I8)).at[at / 16]), sums = ivec4(0);
        UNROLL for (int bit = 0; bit < 32; bit += 8) sums += bitfieldExtract(words, bit, 8);
        total += float(sums.x + sums.y + sums.z + sums.w) * blockScale(p.scales, X_SCALING, row, at, p.k);
    }
    UNROLL for (uint span = THREADS / 2; span > 0; span /= 2) {
        if (me >= span && me < 2 * span) threadSums[me] = total;
        barrier();
        if (me < span) total += threadSums[me + span];
    }
    if (me == 0) storeOne(p.sums, row, F32, total);
}
