#version 460
// The delta rule's g and beta, from a layer's a and b. An invocation takes one head of one token.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "recurrent/gates.glsl"

layout(push_constant) uniform Arguments {
    Address a, b, rate, dtBias, g, beta;
    ivec2 aStrides, bStrides;
    uint rows, tokens, heads;
} p;

layout(constant_id = 1) const uint A_TYPE = F32;
layout(constant_id = 2) const uint B_TYPE = F32;
layout(constant_id = 3) const uint RATE_TYPE = F32;
layout(constant_id = 4) const uint DT_BIAS_TYPE = F32;

#include "recurrent/tokens.glsl"

void main() {
    uint row = groupIndex() * THREADS + gl_LocalInvocationIndex;
    uint head = takeDigit(row, p.heads), token = takeDigit(row, p.tokens);
    if (row >= p.rows) return;
    float a = loadOne(tokenAddress(p.a, p.aStrides, row, token, A_TYPE), head, A_TYPE);
    float b = loadOne(tokenAddress(p.b, p.bStrides, row, token, B_TYPE), head, B_TYPE);
    float g = loadOne(p.rate, head, RATE_TYPE) * softplus(a + loadOne(p.dtBias, head, DT_BIAS_TYPE));
    storeOne(resultAddress(p.g, row, token, p.heads, F32), head, F32, g);
    storeOne(resultAddress(p.beta, row, token, p.heads, F32), head, F32, sigmoid(b));
}
