#version 460
// One step of AdamW, in place, on contiguous and aligned arrays. An invocation does one piece.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/scramble.glsl"

layout(constant_id = 1) const uint PARAM_TYPE = F32;
layout(constant_id = 2) const uint GRAD_TYPE = F32;
layout(constant_id = 3) const bool STEP_ON_DEVICE = false;
layout(constant_id = 4) const uint M_TYPE = F32;
layout(constant_id = 5) const uint V_TYPE = F32;
layout(constant_id = 6) const bool LR_ON_DEVICE = false;

// From `step` on, the addresses are numbers in disguise, which change from call to call: two floats each.
layout(push_constant) uniform Arguments {
    Address params, grads, m, v;
    Address step, seed;
    Address rates;      // lr, and 1 - lr * weight_decay; or the address of lr
    Address betaGaps;   // 1 - beta
    Address betaLogs;
    Address eps;        // and weight_decay
    uint pieces, tail;  // whole pieces, and the elements after them
} p;

vec2 rates, corrections;  // the second is 1 - beta^step

vec2 floats(Address bits) { return uintBitsToFloat(unpackUint2x32(bits)); }

// 1 - exp(x) for x <= 0, with no cancellation near 0.
vec2 oneLessExp(vec2 x) {
    vec2 series = vec2(1);
    UNROLL for (uint term = 8; term > 1; term--) series = 1 + series * x / term;
    return mix(1 - exp(x), -x * series, greaterThan(x, vec2(-0.5)));
}

// To bfloat16, upwards with the chance that keeps the mean. The result is exact in it.
float roundedAtRandom(float value, uint random) {
    uint bits = floatBitsToUint(value);
    return (bits << 1) >= 0xFEFE0000u ? value : uintBitsToFloat((bits + (random & 0xFFFFu)) & 0xFFFF0000u);
}

void update(inout vec4 params, vec4 grads, inout vec4 m, inout vec4 v) {
    vec2 gaps = floats(p.betaGaps);
    m += gaps.x * (grads - m);
    v = (1 - gaps.y) * v + gaps.y * grads * grads;
    vec4 sizes = sqrt(v) * inversesqrt(corrections.y) + floats(p.eps).x;
    params = params * rates.y - rates.x / corrections.x * (m / sizes);
}

Eight readPiece(Address array, uint piece, uint type) {
    Address start = rowAddress(array, piece, 8, type);
    if (piece < p.pieces) return loadEight(start, 0, type);
    Eight values = Eight(0);
    UNROLL for (uint i = 0; i < 7; i++)
        if (i < p.tail) values[i / 4][i % 4] = loadOne(start, i, type);
    return values;
}

void writePiece(Address array, uint piece, uint type, Eight values) {
    Address start = rowAddress(array, piece, 8, type);
    if (piece < p.pieces) {
        storeEight(start, 0, type, values);
        return;
    }
    UNROLL for (uint i = 0; i < 7; i++)
        if (i < p.tail) storeOne(start, i, type, values[i / 4][i % 4]);
}

void main() {
    uint piece = groupIndex() * THREADS + gl_LocalInvocationIndex;
    if (piece > p.pieces) return;
    Eight params = readPiece(p.params, piece, PARAM_TYPE), grads = readPiece(p.grads, piece, GRAD_TYPE);
    Eight m = readPiece(p.m, piece, M_TYPE), v = readPiece(p.v, piece, V_TYPE);
    uint stepNumber = STEP_ON_DEVICE ? uint(max(int(Words(p.step).at[0]), 1)) : uint(p.step);
    rates = floats(p.rates);
    if (LR_ON_DEVICE) rates = vec2(0, 1) + loadOne(p.rates, 0, F32) * vec2(1, -floats(p.eps).y);
    corrections = oneLessExp(float(stepNumber) * floats(p.betaLogs));
    UNROLL for (uint i = 0; i < 2; i++) update(params[i], grads[i], m[i], v[i]);

    if (PARAM_TYPE == BF16) {
        uint stream = scrambled(scrambled(scrambled(uint(p.seed)) + uint(p.seed >> 32)) + stepNumber);
        uint random = scrambled(stream + scrambled(piece));
        UNROLL for (uint i = 0; i < 8; i++) {
            if (i % 2 == 0) random = scrambled(random + 0x9E3779B9u);
            params[i / 4][i % 4] = roundedAtRandom(params[i / 4][i % 4], random >> i % 2 * 16);
        }
    }
    writePiece(p.params, piece, PARAM_TYPE, params);
    writePiece(p.m, piece, M_TYPE, m);
    writePiece(p.v, piece, V_TYPE, v);
}
