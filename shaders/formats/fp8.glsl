// FP8_*: e4m3 floats. The two codes of NaN read as 480 and -480, which saves instructions.
#include "formats/common/float_scales.glsl"
#define CUSTOM_PIECES

uvec2 ggufPiece(Bytes block, uint piece) {
    uvec2 words = uvec2(0);
    UNROLL for (uint i = 0; i < 8; i++) words |= placeByte(byteAt(block, 4 + 8 * piece + i), i);
    return words;
}

Pair levels(Piece bits, uint piece, uint pair) {
    // At the bottom of float16's exponent the same seven bits mean the same number, times 2^-8.
    uint codes = (pair < 2 ? bits.low : bits.high) << (8 - pair % 2 * 8);
    return enlargedHalves((codes >> 1 & 0x3F803F80u) | (codes & 0x80008000u), Pair(256));
}
