// Q8_0: float16 d, 32 signed bytes. weight = d * code
// A piece's first four codes go in `low` and its last four in `high`, as code + 128.
#define CUSTOM_PIECES

uint fourCodes(Bytes block, uint at) {
    uint word = byteAt(block, at) | byteAt(block, at + 1) << 16 | byteAt(block, at + 2) << 8 | byteAt(block, at + 3) << 24;
    return word ^ 0x80808080u;
}

uvec2 ggufPiece(Bytes block, uint piece) { return uvec2(fourCodes(block, 2 + 8 * piece), fourCodes(block, 6 + 8 * piece)); }
uint ggufSide(Bytes block, uint chunk) { return shortAt(block, 0); }

Pair levels(Piece bits, uint piece, uint pair) {
    return integerPair(((pair < 2 ? bits.low : bits.high) >> pair % 2 * 8) & 0x00FF00FFu, 0, 128);
}

float scale(Piece bits, uint piece) { return unpackHalf2x16(bits.side).x; }
