// NVFP4: an unsigned e4m3 byte s for each 16 of 64 weights, then 32 bytes of 4-bit floats. weight = s / 2 * level
// NVFP4_ROW: a float32 factor, then a whole row of those blocks.
#include "formats/common/e2m1_levels.glsl"
#define CUSTOM_PIECES

layout(constant_id = 12) const uint BLOCK_WEIGHTS = 64;
layout(constant_id = 13) const uint BLOCK_BYTES = 0;  // the factor's
#define WIDE_SCALES (BLOCK_BYTES > 0)
#define GGUF_BYTES (BLOCK_BYTES + min(BLOCK_WEIGHTS, p.k) / 64 * 36)

// GGUF reads e4m3's NaN as zero, and ignores the top bit.
uint finiteScale(uint s) { return s == 0x7F ? 0 : s & 0x7F; }

uvec2 ggufPiece(Bytes block, uint piece) {
    uint codes = BLOCK_BYTES + piece / 8 * 36 + 4;
    uvec2 words = uvec2(0);
    UNROLL for (uint i = 0; i < 8; i++)
        words |= placeCode(stripedField(block, codes, 8, 4, piece % 8 * 8 + i), uvec2(4, 0), piece % 4, i);
    return words;
}

uint ggufSide(Bytes block, uint chunk) {
    uint at = BLOCK_BYTES + chunk / 2 * 36 + chunk % 2 * 2;
    return finiteScale(byteAt(block, at)) | finiteScale(byteAt(block, at + 1)) << 8;
}

uint ggufBlock(Bytes block) { return BLOCK_BYTES > 0 ? wordAt(block, 0) : 0; }

float scale(Piece bits, uint piece) {
    // At the bottom of float16's exponent the same seven bits mean the same number, times 2^-8.
    float own = widenHalves(bitsOf(bits.side, piece / 2 * 8, 7) << 7).x * 128.0;
    return BLOCK_BYTES > 0 ? own * uintBitsToFloat(bits.block) : own;
}
