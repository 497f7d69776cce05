// IQ1_M: 32 index bytes; a nibble for each 8 weights, with the index's top and delta's sign; four 16-bit words, each
// with four 3-bit s, one for 16 weights, and a nibble of float16 d. weight = d * (2s + 1) * (grid[index] + delta)
#include "formats/common/iq1_levels.glsl"

uvec2 ggufPiece(Bytes block, uint piece) {
    return uvec2(byteAt(block, piece) << piece % 4 * 8, shortAt(block, 32 + piece / 4 * 2) ^ 0x8888u);
}

uint ggufSide(Bytes block, uint chunk) { return bitsOf(shortAt(block, 48 + chunk / 2 * 2), chunk % 2 * 6, 6); }

uint ggufBlock(Bytes block) {
    uint d = 0;
    UNROLL for (uint i = 0; i < 4; i++) d |= byteAt(block, 49 + 2 * i) >> 4 << 4 * i;
    return d;
}

Pair levels(Piece bits, uint piece, uint pair) {
    return iq1Levels(bits, piece, pair, bitsOf(bits.high, 4 * piece, 3), bitsOf(bits.high, 4 * piece + 3, 1));
}

float scale(Piece bits, uint piece) {
    return widenHalves(bits.block).x * float(2 * bitsOf(bits.side, piece / 2 * 3, 3) + 1);
}
