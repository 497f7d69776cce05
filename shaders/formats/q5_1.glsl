// Q5_1: float16 d, float16 m, 32 fifth bits, 16 bytes of nibbles. weight = d * code + m
#define CODE_ZERO 0
#define HAS_OFFSET

uint ggufCode(Bytes block, uint i) { return stripedField(block, 8, 16, 4, i) | stripedField(block, 4, 1, 1, i) << 4; }
uint ggufSide(Bytes block, uint chunk) { return wordAt(block, 0); }

vec2 scaleAndOffset(Piece bits, uint piece) { return widenHalves(bits.side); }
