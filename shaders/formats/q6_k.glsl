// Q6_K: 128 bytes of nibbles; 64 bytes of top bit pairs; a signed byte s for each 16 weights; float16 d.
// weight = d * s * (code - 32)
#define CODE_ZERO 32

uint ggufCode(Bytes block, uint i) {
    return stripedField(block, 0, 64, 4, i) | stripedField(block, 128, 32, 2, i) << 4;
}
uint ggufSide(Bytes block, uint chunk) { return shortAt(block, 192 + 2 * chunk); }
uint ggufBlock(Bytes block) { return shortAt(block, 208); }

float scale(Piece bits, uint piece) {
    return widenHalves(bits.block).x * float(bitfieldExtract(int(bits.side), int(piece / 2 * 8), 8));
}
