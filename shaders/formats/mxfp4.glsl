// MXFP4: an exponent byte e, 16 bytes of 4-bit floats. weight = 2^(e - 128) * level
#include "formats/common/e2m1_levels.glsl"
#define WIDE_SCALES true

uint ggufCode(Bytes block, uint i) { return stripedField(block, 1, 16, 4, i); }
uint ggufSide(Bytes block, uint chunk) { return byteAt(block, 0); }

float scale(Piece bits, uint piece) {
    return uintBitsToFloat(bits.side < 2 ? 0x00200000u << bits.side : (bits.side - 1) << 23);
}
