#version 460
// Writes new keys and values after each sequence's last, in the cache's format. An invocation does a chunk:
// 32 elements if either cache is quantized, and otherwise 8.
// A sequence with too little room is left as it was. Unless this kernel ADVANCES, kv_advance.comp follows it.
// If SLOTTED, the cache's batches are pages, and `lengths` gives each new token's slot among all of theirs.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"
#include "attention/kv_formats.glsl"

layout(constant_id = 1) const uint K_SOURCE_TYPE = F32;
layout(constant_id = 2) const uint K_CACHE_TYPE = F16;
layout(constant_id = 3) const uint V_SOURCE_TYPE = F32;
layout(constant_id = 4) const uint V_CACHE_TYPE = F16;
layout(constant_id = 5) const bool ADVANCES = false;  // a workgroup holds a whole sequence, and so can do that too
layout(constant_id = 6) const bool ROTATES = false;   // keys turn by their positions; HALVES must be whole pieces
layout(constant_id = 7) const bool SLOTTED = false;
layout(constant_id = 8) const uint SIDES = 2;  // 1 for a latent cache, which has only keys

const uint CHUNK_PIECES = K_CACHE_TYPE >= Q8_0 || V_CACHE_TYPE >= Q8_0 ? 4 : 1;

layout(push_constant) uniform Arguments {
    Address k, kCache, kExponents, v, vCache, vExponents, lengths, overflowed, factors, table;
    uint kBatchStride, kHeadStride, kTokenStride, vBatchStride, vHeadStride, vTokenStride;
    uint batches, heads, tokens, width, capacity, pairs;  // the width is a multiple of 8
} p;

#include "attention/kv_lengths.glsl"
#include "lib/rotation.glsl"

float values[32];

uint nearestIq4Code(float level) {
    uint code = 0;
    UNROLL for (uint i = 1; i < 16; i++) code += uint(2 * level > iq4Level(i - 1) + iq4Level(i));
    return code;
}

// The scale and offset that GGUF's own encoders choose.
vec2 chooseLine(uint type) {
    float low = values[0], high = low, extreme = low, range = halfRange(type), poison = 0;
    UNROLL for (uint i = 0; i < 32; i++) {
        low = min(low, values[i]);
        high = max(high, values[i]);
        if (abs(values[i]) > abs(extreme)) extreme = values[i];
        if (isNaN(values[i])) poison = values[i];  // min and max would hide it
    }
    if (hasOffset(type)) return vec2((high - low) / (2 * range - 1) + poison, low);
    return vec2((type == Q8_0 ? abs(extreme) / 127 : extreme / (type == IQ4_NL ? -127 : -range)) + poison,
                0);
}

uint codeOf(float level, uint type) {
    float range = halfRange(type);
    if (type == IQ4_NL) return nearestIq4Code(level);
    if (type == Q8_0) return uint(128 + sign(level) * floor(abs(level) + 0.5));
    return uint(clamp(level + (hasOffset(type) ? 0.5 : range + 0.5), 0, 2 * range - 1));
}

void encodeChunk(KvChunk target, uint type) {
    vec2 line = chooseLine(type), fit = vec2(0);
    float inverse = abs(line.x) < 1e-30 ? 0 : 1 / line.x;
    uvec4 low = uvec4(0), high = uvec4(0);
    UNROLL for (uint i = 0; i < 32; i++) {
        uint code = codeOf((values[i] - line.y) * inverse, type);
        uvec2 words = type == Q8_0 ? placeByte(code, i % 8)
            : placeCode(code, codeWidths(type), i / 8, i % 8);
        low[i / 8] |= words.x;
        high[wordOfPiece(i / 8, highBytes(type))] |= words.y;
        if (type == IQ4_NL) fit += iq4Level(code) * vec2(values[i], iq4Level(code));
    }
    if (type == IQ4_NL) line.x = fit.x / fit.y;  // the best scale for these codes
    storeField(target.low, target.slot, 16, low);
    storeField(target.high, target.slot, highBytes(type), high);
    storeField(target.side, target.slot, sideBytes(type), uvec4(narrowTwo(line, F16)));
}

uint batch, head, token, chunk, position, row;

Eight newPiece(Address source, uint piece, uint type, bool rotates) {
    if (!rotates) return loadEight(source, piece, type);
    if (!HALVES) return turnedNeighbours(loadEight(source, piece, type), piece, int(position));
    uint inHalf = piece % (p.pairs / 8);
    Eight first = loadEight(source, inHalf, type), second = loadEight(source, inHalf + p.pairs / 8, type);
    turnHalves(first, second, inHalf, int(position));
    return piece == inHalf ? first : second;
}

uint pieceOfChunk(uint i) { return min(CHUNK_PIECES * chunk + i, p.width / 8 - 1); }

// Attention does not read it, but a product with the cache as its weights does.
void storeExponent(Address source, uint sourceType, Address exponents) {
    float peak = 0;
    for (uint piece = 0; piece < p.width / 8; piece++) peak = max(peak, peakOf(loadEight(source, piece, sourceType)));
    storeField(exponents, row, 1, uvec4(exponentOf(4 * peak)));
}

void appendChunk(Address source, uvec3 strides, uint sourceType, Address cache, Address exponents, uint type,
                 bool rotates) {
    source = rowAddress(rowAddress(source, batch, strides.x, sourceType), head, strides.y, sourceType);
    source = rowAddress(source, token, strides.z, sourceType);
    UNROLL for (uint i = 0; i < CHUNK_PIECES; i++) {
        Eight eight = newPiece(source, pieceOfChunk(i), sourceType, rotates);
        UNROLL for (uint e = 0; e < 8; e++) values[8 * i + e] = eight[e / 4][e % 4];
        if (!isQuantized(type)) storeEight(rowAddress(cache, row, p.width, type), pieceOfChunk(i), type, eight);
    }
    if (!isQuantized(type)) return;
    encodeChunk(findChunk(cache, row, chunk, p.width, type), type);
    if (chunk == 0) storeExponent(source, sourceType, exponents);
}

void main() {
    uint index = ADVANCES ? gl_LocalInvocationIndex : groupIndex() * THREADS + gl_LocalInvocationIndex;
    chunk = takeDigit(index, ceilDiv(p.width, 8 * CHUNK_PIECES));
    token = takeDigit(index, p.tokens);
    head = takeDigit(index, p.heads);
    bool isKey = takeDigit(index, SIDES) == 0, isSpare = ADVANCES && index > 0;
    batch = ADVANCES ? groupIndex() : index;
    if (batch >= (SLOTTED ? 1 : p.batches)) return;
    uint filled = lengthOf(SLOTTED ? token : batch), page = SLOTTED ? filled / p.capacity : batch;
    position = SLOTTED ? filled % p.capacity : filled + token;
    row = (page * p.heads + head) * p.capacity + slotOf(position);
    if ((SLOTTED ? page < p.batches : hasRoom(filled, p.tokens)) && !isSpare) {
        uvec3 kStrides = uvec3(p.kBatchStride, p.kHeadStride, p.kTokenStride);
        uvec3 vStrides = uvec3(p.vBatchStride, p.vHeadStride, p.vTokenStride);
        if (isKey) appendChunk(p.k, kStrides, K_SOURCE_TYPE, p.kCache, p.kExponents, K_CACHE_TYPE, ROTATES);
        else if (SIDES > 1) appendChunk(p.v, vStrides, V_SOURCE_TYPE, p.vCache, p.vExponents, V_CACHE_TYPE, false);
    }
    if (!ADVANCES) return;
    barrier();  // every invocation has read the old length
    if (gl_LocalInvocationIndex == 0) advance(batch, filled, p.tokens);
}
