// IQ3_S: float16 d; an index byte for each 4 weights; 8 bytes of ninth index bits; 32 bytes of signs; a 4-bit s for
// each 32 weights. weight = d * (2s + 1) * sign * grid[index]
// `high` has the signs, laid out as 1-bit codes. `side` has the ninth bits, then s.
#include "formats/common/signed_grids.glsl"
#define CODES_IN_SIDE

uvec2 ggufPiece(Bytes block, uint piece) {
    uvec2 words = uvec2(shortAt(block, 2 + 2 * piece) << piece % 2 * 16, 0);
    uint signs = byteAt(block, 74 + piece);
    UNROLL for (uint i = 0; i < 8; i++) words |= placeCode(bitsOf(signs, i, 1), uvec2(0, 1), piece % 4, i);
    return words;
}

uint ggufSide(Bytes block, uint chunk) {
    return byteAt(block, 66 + chunk) | stripedField(block, 106, 1, 4, chunk) << 8;
}

// The ninth bits replace signs of the chunk's other half.
uint ninthBitsAt(uint piece) { return 8 - piece / 2 * 8; }
uint highWithSide(Piece bits, uint piece) { return bitfieldInsert(bits.high, bits.side, int(ninthBitsAt(piece)), 8); }

Pair levels(Piece bits, uint piece, uint pair) {
    uint ninthBit = bitsOf(bits.high, ninthBitsAt(piece) + 2 * piece + pair / 2, 1);
    uint index = bitsOf(bits.low, piece % 2 * 16 + pair / 2 * 8, 8) | ninthBit << 8;
    return withSigns(iq3Sizes(table[index], pair), bits.high << (15 - codeAt(1, piece, pair)));
}

float scale(Piece bits, uint piece) { return oddScale(bits, bits.side >> 8); }
