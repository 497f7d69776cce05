// IQ2_XS: float16 d; for each 8 weights, a 9-bit index and 7 signs; a 4-bit s for each 16 weights.
// weight = d * (2s + 1) / 8 * sign * grid[index]
#include "formats/common/signed_grids.glsl"

uvec2 ggufPiece(Bytes block, uint piece) { return uvec2(shortAt(block, 2 + 2 * piece) << piece % 2 * 16, 0); }
uint ggufSide(Bytes block, uint chunk) { return byteAt(block, 66 + chunk); }

Pair levels(Piece bits, uint piece, uint pair) {
    uint at = piece % 2 * 16, signs = withEighthSign(bitsOf(bits.low, at + 9, 7));
    return withSigns(iq2Sizes(table[bitsOf(bits.low, at, 9)], pair), pairSigns(signs, pair));
}

float scale(Piece bits, uint piece) { return oddScale(bits, bitsOf(bits.side, piece / 2 * 4, 4)) * 0.125; }
