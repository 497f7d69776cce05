// IQ4_NL: float16 d, 16 bytes of nibbles. weight = d * level[code]
#include "formats/common/iq4_levels.glsl"

uint ggufCode(Bytes block, uint i) { return stripedField(block, 2, 16, 4, i); }
uint ggufSide(Bytes block, uint chunk) { return shortAt(block, 0); }

float scale(Piece bits, uint piece) { return widenHalves(bits.side).x; }
