// INT8_*: 8-bit codes in groups.
#include "formats/common/groups.glsl"
#define CUSTOM_PIECES

uvec2 ggufPiece(Bytes block, uint piece) {
    uvec2 words = uvec2(0);
    UNROLL for (uint i = 0; i < 8; i++) words |= placeByte(ggufCode(block, 8 * piece + i), i);
    return words;
}

Pair levels(Piece bits, uint piece, uint pair, float zero) { return bytePair(uvec2(bits.low, bits.high), pair, zero); }
