// IQ2_XXS: float16 d; for each 32 weights, four index bytes, then a word of 4 x 7 signs and a 4-bit s.
// weight = d * (2s + 1) / 8 * sign * grid[index]
#include "formats/common/signed_grids.glsl"

uvec2 ggufPiece(Bytes block, uint piece) {
    return uvec2(wordAt(block, 2 + piece / 4 * 8), wordAt(block, 6 + piece / 4 * 8));
}

Pair levels(Piece bits, uint piece, uint pair) {
    uint signs = withEighthSign(bitsOf(bits.high, 7 * piece, 7));
    return withSigns(iq2Sizes(table[bitsOf(bits.low, 8 * piece, 8)], pair), pairSigns(signs, pair));
}

float scale(Piece bits, uint piece) { return oddScale(bits, bits.high >> 28) * 0.125; }
