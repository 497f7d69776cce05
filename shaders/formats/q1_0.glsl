// Q1_0: float16 d, 16 bytes of bits. weight = d for a set bit, and -d for a clear one.

uint ggufCode(Bytes block, uint i) { return stripedField(block, 2, 1, 1, i); }
uint ggufBlock(Bytes block) { return shortAt(block, 0); }

// Each bit turns the sign of a float16 -1.
Pair levels(Piece bits, uint piece, uint pair) {
    return halves(0xBC00BC00u ^ (bits.low << 15 - codeAt(1, piece, pair) & 0x80008000u));
}

float scale(Piece bits, uint piece) { return widenHalves(bits.block).x; }
