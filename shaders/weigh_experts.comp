#version 460
// y[token] = the sum over its experts of weight * product, in a fixed order.
#include "lib/common.glsl"
#include "lib/elements.glsl"

layout(constant_id = 1) const uint WEIGHT_TYPE = F32;

layout(push_constant) uniform Arguments {
    Address products, weights, y, bias, residual;  // products: float32 [tokens, top, n rounded up to four]
    uint tokens, top, n, yStride, residualStride;
} p;

#include "lib/epilogue.glsl"

void main() {
    uint token = groupIndex() * THREADS + gl_LocalInvocationIndex, fours = ceilDiv(p.n, 4);
    uint four = takeDigit(token, fours);
    if (token >= p.tokens) return;
    vec4 total = vec4(0);
    for (uint pair = token * p.top; pair < (token + 1) * p.top; pair++)
        total += loadOne(p.weights, pair, WEIGHT_TYPE)
            * loadFour(rowAddress(p.products, pair, 4 * fours, F32), four, F32);
    finishFour(token, 4 * four, total);
}
