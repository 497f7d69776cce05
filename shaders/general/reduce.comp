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
    FOR_EACH_BATCH(first) {
        Four fours[TURNS];
        FOR_EACH_TURN(turn) fours[turn] = readX(placeOf(first, turn));
        FOR_EACH_TURN(turn) {
            uint at = placeOf(first, turn);
            Shared front = join(termOf(fours[turn], at, 0), termOf(fours[turn], at, 1));
            total = join(total, join(front, join(termOf(fours[turn], at, 2), termOf(fours[turn], at, 3))));
        }
    }
    Value result = valueOfTotal(joinLanes(total));
    if (DIVIDES) result = ofReal(quotient(result.real, p.number));
    if (exists && lane == 0) writeOne(placeIn(p.y, p.yStrides, segment, Y_TYPE), Y_TYPE, storedBits(result, Y_TYPE));
}
