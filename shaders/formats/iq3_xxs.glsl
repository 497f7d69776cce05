// IQ3_XXS: float16 d; an index byte for each 4 weights; for each 32 weights, a word of 4 x 7 signs and a 4-bit s.
// weight = d * (2s + 1) / 4 * sign * grid[index]
#include "formats/common/signed_grids.glsl"

uvec2 ggufPiece(Bytes block, uint piece) {
    return uvec2(shortAt(block, 2 + 2 * piece) << piece % 2 * 16, wordAt(block, 66 + piece / 4 * 4));
}

Pair levels(Piece bits, uint piece, uint pair) {
    uint index = bitsOf(bits.low, piece % 2 * 16 + pair / 2 * 8, 8);
    return withSigns(iq3Sizes(table[index], pair), pairSigns(withEighthSign(bitsOf(bits.high, 7 * piece, 7)), pair));
}

float scale(Piece bits, uint piece) { return oddScale(bits, bits.high >> 28) * 0.25; }
