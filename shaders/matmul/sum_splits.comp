#version 460
// Adds the float32 partial products of a split k, in a fixed order, and applies the epilogue.
#include "lib/common.glsl"
#include "lib/elements.glsl"

layout(push_constant) uniform Arguments {
    Address partials, y, bias, residual;  // partials: [splits, rows, n rounded up to four]
    uint rows, n, splits, yStride, residualStride;
} p;

#include "matmul/epilogue.glsl"

const uint LOADS_IN_FLIGHT = 4;

void main() {
    uint fours = ceilDiv(p.n, 4), index = groupIndex() * THREADS + gl_LocalInvocationIndex;
#ifdef PATCHES
    // Thirty-two neighbours write as many neighbouring pixels.
    uint row = takeDigit(index, 32), four = takeDigit(index, fours);
    index = (32 * index + row) * fours + four;
#endif
    if (index / fours >= p.rows) return;
    vec4 total = vec4(0);
    for (uint first = 0; first < p.splits; first += LOADS_IN_FLIGHT) {
        UNROLL for (uint i = 0; i < LOADS_IN_FLIGHT; i++) {
            vec4 part = loadFour(rowAddress(p.partials, min(first + i, p.splits - 1) * p.rows, 4 * fours, F32), index,
                                 F32);
            total += first + i < p.splits ? part : vec4(0);
        }
    }
    finishFour(index / fours, index % fours * 4, total);
}
