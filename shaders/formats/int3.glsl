// INT3_*: 3-bit codes in groups.
#include "formats/common/groups.glsl"

Pair levels(Piece bits, uint piece, uint pair, float zero) {
    return codePair(uvec2(bits.low, bits.high), uvec2(2, 1), piece, pair, zero);
}
