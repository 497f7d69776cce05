#version 460
// y[token] = the sum over its experts of weight * product, in a fixed order. A dropped pair's weight counts as 0.
#include "lib/common.glsl"
#include "lib/elements.glsl"

layout(constant_id = 1) const uint WEIGHT_TYPE = F32;
layout(constant_id = 2) const uint IN_FLIGHT = 1;  // pairs that are loaded at once; it divides `top`

layout(push_constant) uniform Arguments {
    Address products, weights, ids, y, bias, residual;  // products: float32 [tokens, top, n rounded up to four]
    uint tokens, top, experts, n, yStride, residualStride;
} p;

#include "matmul/epilogue.glsl"

void main() {
    uint token = groupIndex() * THREADS + gl_LocalInvocationIndex, fours = ceilDiv(p.n, 4);
    uint four = takeDigit(token, fours);
    if (token >= p.tokens) return;
    vec4 total = vec4(0);
    for (uint first = token * p.top; first < (token + 1) * p.top; first += IN_FLIGHT) {
        UNROLL for (uint i = 0; i < IN_FLIGHT; i++) {
            float weight = loadOne(p.weights, first + i, WEIGHT_TYPE);
            vec4 product = loadFour(rowAddress(p.products, first + i, 4 * fours, F32), four, F32);
            total += (Words(p.ids).at[first + i] < p.experts ? weight : 0) * product;
        }
    }
    finishFour(token, 4 * four, total);
}
