// TQ2_0: 64 bytes of 2-bit codes, float16 d. weight = d * (code - 1)
#define CODE_ZERO 1

uint ggufCode(Bytes block, uint i) { return stripedField(block, 0, 32, 2, i); }
uint ggufBlock(Bytes block) { return shortAt(block, 64); }

float scale(Piece bits, uint piece) { return widenHalves(bits.block).x; }
