// IQ1_S: float16 d; 32 index bytes; for each 32 weights, 16 bits: four 3-bit index tops, a 3-bit s and delta's sign.
// weight = d * (2s + 1) * (grid[index] + delta)
#include "formats/common/iq1_levels.glsl"

uvec2 ggufPiece(Bytes block, uint piece) {
    return uvec2(byteAt(block, 2 + piece) << piece % 4 * 8, shortAt(block, 34 + piece / 4 * 2) ^ 0x8000u);
}

uint ggufBlock(Bytes block) { return shortAt(block, 0); }

Pair levels(Piece bits, uint piece, uint pair) {
    return iq1Levels(bits, piece, pair, bitsOf(bits.high, 3 * piece, 3), bits.high >> 15);
}

float scale(Piece bits, uint piece) { return widenHalves(bits.block).x * float(2 * bitsOf(bits.high, 12, 3) + 1); }
