// Q4_1: float16 d, float16 m, 16 bytes of nibbles. weight = d * code + m
#define CODE_ZERO 0
#define HAS_OFFSET

uint ggufCode(Bytes block, uint i) { return stripedField(block, 4, 16, 4, i); }
uint ggufSide(Bytes block, uint chunk) { return wordAt(block, 0); }

vec2 scaleAndOffset(Piece bits, uint piece) { return widenHalves(bits.side); }
