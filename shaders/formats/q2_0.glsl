// Q2_0: float16 d, 16 bytes of 2-bit codes. weight = d * (code - 1)
#define CODE_ZERO 1

uint ggufCode(Bytes block, uint i) { return stripedField(block, 2, 1, 2, i); }
uint ggufBlock(Bytes block) { return shortAt(block, 0); }

float scale(Piece bits, uint piece) { return widenHalves(bits.block).x; }
