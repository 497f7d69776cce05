// Q5_0: float16 d, 32 fifth bits, 16 bytes of nibbles. weight = d * (code - 16)
#define CODE_ZERO 16

uint ggufCode(Bytes block, uint i) { return stripedField(block, 6, 16, 4, i) | stripedField(block, 2, 1, 1, i) << 4; }
uint ggufSide(Bytes block, uint chunk) { return shortAt(block, 0); }

float scale(Piece bits, uint piece) { return widenHalves(bits.side).x; }
