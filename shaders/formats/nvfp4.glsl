// NVFP4: an unsigned e4m3 byte s for each 16 of 64 weights, then 32 bytes of 4-bit floats. weight = s / 2 * level
#include "formats/common/e2m1_levels.glsl"

// GGUF reads e4m3's NaN as zero, and ignores the top bit.
uint finiteScale(uint s) { return s == 0x7F ? 0 : s & 0x7F; }

uint ggufCode(Bytes block, uint i) { return stripedField(block, 4, 8, 4, i); }

uint ggufSide(Bytes block, uint chunk) {
    return finiteScale(byteAt(block, 2 * chunk)) | finiteScale(byteAt(block, 2 * chunk + 1)) << 8;
}

// At the bottom of float16's exponent the same seven bits mean the same number, times 2^-8.
float scale(Piece bits, uint piece) { return widenHalves(bitsOf(bits.side, piece / 2 * 8, 7) << 7).x * 128.0; }
