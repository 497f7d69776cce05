// NF4_* and FP4_*: the two tables of bitsandbytes. Float16 holds neither exactly, so float32 kernels get whole words.
#include "formats/common/float_scales.glsl"

layout(constant_id = 13) const bool IS_FP4 = false;

uint ggufCode(Bytes block, uint i) { return bitsOf(byteAt(block, 4 + i / 2), i % 2 * 4, 4); }

float levelOf(uint code) {
    const float NORMAL[16] = {-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0,
                              0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1};
    const float SIZES[8] = {0, 0.0625 / 12, 8.0 / 12, 1, 4.0 / 12, 0.5, 2.0 / 12, 0.25};
    return !IS_FP4 ? NORMAL[code] : code < 8 ? SIZES[code % 8] : -SIZES[code % 8];
}

#ifdef HALF_MATH
uint tableWord(uint i) { return packHalf2x16(vec2(levelOf(i), 0)); }

Pair levels(Piece bits, uint piece, uint pair) { return TABLE_PAIR(table, bits.low, pair); }
#else
uint tableWord(uint i) { return floatBitsToUint(levelOf(i)); }

Pair levels(Piece bits, uint piece, uint pair) {
    return uintBitsToFloat(uvec2(table[bitsOf(bits.low, 4 * pair, 4)], table[bitsOf(bits.low, 16 + 4 * pair, 4)]));
}
#endif
