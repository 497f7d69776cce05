// Q5_K: a 16-byte header, 32 bytes of fifth bits, then 128 bytes of nibbles.
#include "formats/common/k_scales.glsl"

uint ggufCode(Bytes block, uint i) {
    return stripedField(block, 48, 32, 4, i) | stripedField(block, 16, 32, 1, i) << 4;
}
