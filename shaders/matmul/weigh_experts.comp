#version 460
// y[token] = the sum over its experts of weight * product, in a fixed order. A dropped pair's weight counts as 0.
#include "lib/common.glsl"
#include "lib/elements.glsl"

layout(constant_id = 1) const uint WEIGHT_TYPE = F32;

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
    for (uint pair = token * p.top; pair < (token + 1) * p.top; pair++) {
        float weight = loadOne(p.weights, pair, WEIGHT_TYPE);
        vec4 product = loadFour(rowAddress(p.products, pair, 4 * fours, F32), four, F32);
        total += (Words(p.ids).at[pair] < p.experts ? weight : 0) * product;
    }
    finishFour(token, 4 * four, total);
}
