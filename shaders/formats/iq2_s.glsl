// IQ2_S: float16 d; 32 index bytes; 32 bytes of signs; 8 bytes of 2-bit index tops; a 4-bit s for each 16 weights.
// weight = d * (2s + 1) / 8 * sign * grid[index]
// Each half of a low word has the bottom of an index, under eight signs. `high` has the tops, then the two s.
#include "formats/common/signed_grids.glsl"

uvec2 ggufPiece(Bytes block, uint piece) {
    uint low = byteAt(block, 2 + piece) << piece % 2 * 16, signs = byteAt(block, 34 + piece);
    UNROLL for (uint i = 0; i < 8; i++) low |= bitsOf(signs, i, 1) << (i % 2 * 16 + 8 + piece % 2 * 4 + i / 2);
    return uvec2(low, byteAt(block, 66 + piece / 4) | byteAt(block, 74 + piece / 4) << 8);
}

Pair levels(Piece bits, uint piece, uint pair) {
    uint index = bitsOf(bits.low, piece % 2 * 16, 8) | bitsOf(bits.high, 2 * piece, 2) << 8;
    return withSigns(iq2Sizes(table[index], pair), bits.low << (7 - piece % 2 * 4 - pair));
}

float scale(Piece bits, uint piece) { return oddScale(bits, bitsOf(bits.high, 8 + piece / 2 * 4, 4)) * 0.125; }
