// Q3_K: 32 bytes of third bits; 64 bytes of 2-bit codes; 6-bit s for each 16 weights, in 8 + 4 bytes; float16 d.
// weight = d * (s - 32) * (code - 4)
#define CODE_ZERO 4

uint ggufCode(Bytes block, uint i) { return stripedField(block, 32, 32, 2, i) | stripedField(block, 0, 32, 1, i) << 2; }
uint sixBitScale(Bytes block, uint i) {
    return stripedField(block, 96, 8, 4, i) | stripedField(block, 104, 4, 2, i) << 4;
}
uint ggufSide(Bytes block, uint chunk) {
    return sixBitScale(block, 2 * chunk) | sixBitScale(block, 2 * chunk + 1) << 8;
}
uint ggufBlock(Bytes block) { return shortAt(block, 108); }

float scale(Piece bits, uint piece) {
    return widenHalves(bits.block).x * (float(bitsOf(bits.side, piece / 2 * 8, 8)) - 32.0);
}
