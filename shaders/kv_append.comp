#version 460
// Writes new keys or values after each sequence's last, in the cache's format. An invocation encodes 32 elements.
// A sequence with too little room is left as it was, and kv_advance.comp reports it.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"
#include "attention/kv_formats.glsl"

layout(constant_id = 1) const uint SOURCE_TYPE = F32;
layout(constant_id = 2) const uint CACHE_TYPE = F16;

layout(push_constant) uniform Arguments {
    Address source, cache, exponents, lengths;
    uint batches, heads, tokens, width, capacity;  // the width is a multiple of 8
    uint batchStride, headStride, tokenStride;
} p;

float values[32];

uint nearestIq4Code(float level) {
    uint code = 0;
    UNROLL for (uint i = 1; i < 16; i++) code += uint(2 * level > iq4Level(i - 1) + iq4Level(i));
    return code;
}

// The scale and offset that GGUF's own encoders choose.
vec2 chooseLine() {
    float low = values[0], high = low, extreme = low, range = halfRange(CACHE_TYPE), poison = 0;
    UNROLL for (uint i = 0; i < 32; i++) {
        low = min(low, values[i]);
        high = max(high, values[i]);
        if (abs(values[i]) > abs(extreme)) extreme = values[i];
        if (isnan(values[i])) poison = values[i];  // min and max would hide it
    }
    if (hasOffset(CACHE_TYPE)) return vec2((high - low) / (2 * range - 1) + poison, low);
    return vec2((CACHE_TYPE == Q8_0 ? abs(extreme) / 127 : extreme / (CACHE_TYPE == IQ4_NL ? -127 : -range)) + poison,
                0);
}

uint codeOf(float level) {
    float range = halfRange(CACHE_TYPE);
    if (CACHE_TYPE == IQ4_NL) return nearestIq4Code(level);
    if (CACHE_TYPE == Q8_0) return uint(128 + sign(level) * floor(abs(level) + 0.5));
    return uint(clamp(level + (hasOffset(CACHE_TYPE) ? 0.5 : range + 0.5), 0, 2 * range - 1));
}

void encodeChunk(KvChunk target) {
    vec2 line = chooseLine(), fit = vec2(0);
    float inverse = abs(line.x) < 1e-30 ? 0 : 1 / line.x;
    uvec4 low = uvec4(0), high = uvec4(0);
    UNROLL for (uint i = 0; i < 32; i++) {
        uint code = codeOf((values[i] - line.y) * inverse);
        uvec2 words = CACHE_TYPE == Q8_0 ? placeByte(code, i % 8)
            : placeCode(code, codeWidths(CACHE_TYPE), i / 8, i % 8);
        low[i / 8] |= words.x;
        high[wordOfPiece(i / 8, highBytes(CACHE_TYPE))] |= words.y;
        if (CACHE_TYPE == IQ4_NL) fit += iq4Level(code) * vec2(values[i], iq4Level(code));
    }
    if (CACHE_TYPE == IQ4_NL) line.x = fit.x / fit.y;  // the best scale for these codes
    storeField(target.low, target.slot, 16, low);
    storeField(target.high, target.slot, highBytes(CACHE_TYPE), high);
    storeField(target.side, target.slot, sideBytes(CACHE_TYPE), uvec4(narrowTwo(line, F16)));
}

// Attention does not read it, but a product with the cache as its weights does.
void storeExponent(Address source, uint row) {
    float peak = 0;
    for (uint piece = 0; piece < p.width / 8; piece++) peak = max(peak, peakOf(loadEight(source, piece, SOURCE_TYPE)));
    storeField(p.exponents, row, 1, uvec4(exponentOf(4 * peak)));
}

void main() {
    uint index = groupIndex() * THREADS + gl_LocalInvocationIndex;
    uint chunk = takeDigit(index, ceilDiv(p.width, 32)), token = takeDigit(index, p.tokens);
    uint head = takeDigit(index, p.heads), batch = index;
    if (batch >= p.batches) return;
    uint filled = Words(p.lengths).at[batch];
    if (filled > p.capacity - p.tokens) return;
    uint row = (batch * p.heads + head) * p.capacity + filled + token;
    Address source =
        rowAddress(rowAddress(p.source, batch, p.batchStride, SOURCE_TYPE), head, p.headStride, SOURCE_TYPE);
    source = rowAddress(source, token, p.tokenStride, SOURCE_TYPE);

    UNROLL for (uint i = 0; i < 4; i++) {
        uint piece = min(4 * chunk + i, p.width / 8 - 1);
        Eight eight = loadEight(source, piece, SOURCE_TYPE);
        UNROLL for (uint e = 0; e < 8; e++) values[8 * i + e] = eight[e / 4][e % 4];
        if (!isQuantized(CACHE_TYPE))
            storeEight(rowAddress(p.cache, row, p.width, CACHE_TYPE), piece, CACHE_TYPE, eight);
    }
    if (!isQuantized(CACHE_TYPE)) return;
    encodeChunk(findChunk(p.cache, row, chunk, p.width, CACHE_TYPE));
    if (chunk == 0) storeExponent(source, row);
}
