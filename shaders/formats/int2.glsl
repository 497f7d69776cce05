// INT2_*: 2-bit codes in groups.
#include "formats/common/groups.glsl"

Pair levels(Piece bits, uint piece, uint pair, float zero) {
    return codePair(uvec2(bits.low, 0), uvec2(2, 0), piece, pair, zero);
}
