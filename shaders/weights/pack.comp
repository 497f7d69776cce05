#version 460
// Rearranges rows of GGUF blocks into the device's layout (weights/planes.glsl), and finds each row's exponent.
// A workgroup packs eight rows.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"
#include "weights/weights.glsl"

layout(push_constant) uniform Arguments {
    Address blocks, w, exponents;
    uint firstRow, rows, k;
} p;

shared uint rowExponents[8];

Chunk readChunk(uint row, uint chunk) {
    uint64_t blockIndex = uint64_t(row) * rowBlocks(p.k) + chunk / BLOCK_CHUNKS;
    Bytes block = Bytes(p.blocks + blockIndex * GGUF_BYTES);
    Chunk bits = Chunk(uvec4(0), uvec4(0), 0, 0);
    UNROLL for (uint piece = 0; piece < 4; piece++) {
        uvec2 words = ggufPiece(block, chunk % BLOCK_CHUNKS * 4 + piece);
        bits.low[wordOfPiece(piece, LOW_BYTES)] |= words.x;
        bits.high[wordOfPiece(piece, HIGH_BYTES)] |= words.y;
    }
#if SIDE_BYTES > 0 || defined(HAS_ZERO)
    bits.side = ggufSide(block, chunk % BLOCK_CHUNKS);
#endif
#if !defined(BLOCK_BYTES) || BLOCK_BYTES > 0  // without the define, it is a specialization constant
    bits.block = ggufBlock(block);
#endif
    return bits;
}

// It covers the scale too, since the float16 kernels narrow that by itself.
uint chunkExponent(Chunk bits) {
    uint exponent = 0;
    UNROLL for (uint piece = 0; piece < 4; piece++) {
#ifdef HAS_OFFSET
        vec2 line = abs(scaleAndOffset(pieceOf(bits, piece), piece));
        exponent = max(exponent, exponentOf(line.x * float(1 << CODE_BITS) + line.y));
#else
        exponent = max(exponent, exponentUnlessZero(scale(pieceOf(bits, piece), piece)));
        exponent = max(exponent, exponentOf(peakOf(decodeShare(bits, piece, 1.0))));
#endif
    }
    return exponent;
}

void main() {
    uint inGroup = gl_LocalInvocationIndex / 4 % 8, row = groupIndex() * 8 + inGroup, exponent = 0;
    if (gl_LocalInvocationIndex < 8) rowExponents[gl_LocalInvocationIndex] = 0;
    loadTable();
    barrier();
    Row target = quantizedRow(p.w, p.firstRow + row, p.k);
    uint chunk = gl_LocalInvocationIndex / 32 * 4 + gl_LocalInvocationIndex % 4;
    for (; row < p.rows && chunk < p.k / 32; chunk += THREADS / 8) {
        Chunk bits = readChunk(row, chunk);
        uint slot = chunkSlot(target, chunk);
        storeField(target.band, slot, LOW_BYTES, bits.low);
        storeField(highPlane(target), slot, HIGH_BYTES, bits.high);
        storeField(sidePlane(target), slot, SIDE_BYTES, uvec4(bits.side));
        if (chunk % BLOCK_CHUNKS == 0)
            storeField(blockPlane(target), blockSlot(target, chunk), BLOCK_BYTES, uvec4(bits.block, bits.side, 0, 0));
        exponent = max(exponent, chunkExponent(bits));
    }
    atomicMax(rowExponents[inGroup], exponent);
    barrier();
    if (row < p.rows && gl_LocalInvocationIndex == inGroup * 4)
        storeField(p.exponents, p.firstRow + row, 1, uvec4(rowExponents[inGroup]));
}
