// Q4_K: a 16-byte header, then 128 bytes of nibbles.
#include "formats/common/k_scales.glsl"

uint ggufCode(Bytes block, uint i) { return stripedField(block, 16, 32, 4, i); }
