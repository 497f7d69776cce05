#version 460
// The total of each segment, at the segment's number along y's line. A mean divides it by `number`.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "general/totals.glsl"
#include "general/functions.glsl"

layout(constant_id = 9) const bool DIVIDES = false;

void main() {
    findSegment();
    Shared total = NOTHING;
    FOR_OWN_FOURS(at) {
        Four four = readX(at);
        Shared front = join(termOf(four, at, 0), termOf(four, at, 1));
        total = join(total, join(front, join(termOf(four, at, 2), termOf(four, at, 3))));
    }
    Value result = valueOf(joinLanes(total), TOTAL_TYPE);
    if (DIVIDES) result = ofReal(quotient(result.real, p.number));
    if (exists && lane == 0) writeOne(placeIn(p.y, p.yStrides, segment, Y_TYPE), Y_TYPE, storedBits(result, Y_TYPE));
}
