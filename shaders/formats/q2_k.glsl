// Q2_K: 16 bytes of (s, m) nibbles, one for 16 weights; 64 bytes of 2-bit codes; float16 d and dmin.
// weight = d * s * code - dmin * m
#define CODE_ZERO 0
#define HAS_OFFSET

uint ggufCode(Bytes block, uint i) { return stripedField(block, 16, 32, 2, i); }
uint ggufSide(Bytes block, uint chunk) { return shortAt(block, 2 * chunk); }
uint ggufBlock(Bytes block) { return wordAt(block, 80); }

vec2 scaleAndOffset(Piece bits, uint piece) {
    uint at = piece / 2 * 8;
    return widenHalves(bits.block) * vec2(bitsOf(bits.side, at, 4), -float(bitsOf(bits.side, at + 4, 4)));
}
