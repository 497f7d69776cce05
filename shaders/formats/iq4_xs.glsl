// IQ4_XS: float16 d; 6-bit s for each 32 weights, in 2 + 4 bytes; 128 bytes of nibbles.
// weight = d * (s - 32) * level[code]
#include "formats/common/iq4_levels.glsl"

uint ggufCode(Bytes block, uint i) { return stripedField(block, 8, 16, 4, i); }
uint ggufSide(Bytes block, uint chunk) {
    return stripedField(block, 4, 1, 4, chunk) | stripedField(block, 2, 1, 2, chunk) << 4;
}
uint ggufBlock(Bytes block) { return shortAt(block, 0); }

float scale(Piece bits, uint piece) { return widenHalves(bits.block).x * (float(bits.side) - 32.0); }
