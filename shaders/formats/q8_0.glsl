// Q8_0: float16 d, 32 signed bytes. weight = d * code
#define CUSTOM_PIECES

uvec2 ggufPiece(Bytes block, uint piece) {
    uvec2 words = uvec2(0);
    UNROLL for (uint i = 0; i < 8; i++) words |= placeByte(byteAt(block, 2 + 8 * piece + i) ^ 128, i);
    return words;
}

uint ggufSide(Bytes block, uint chunk) { return shortAt(block, 0); }

Pair levels(Piece bits, uint piece, uint pair) { return bytePair(uvec2(bits.low, bits.high), pair, 128); }

float scale(Piece bits, uint piece) { return widenHalves(bits.side).x; }
