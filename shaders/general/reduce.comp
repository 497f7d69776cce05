#version 460
// The total of each segment, at the segment's number along y's line. A mean divides it by `number`.
// With PRODUCTS, each element is first multiplied by the one at its place in `first`.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "general/totals.glsl"
#include "general/functions.glsl"

layout(constant_id = 9) const bool DIVIDES = false;

#ifdef PRODUCTS
layout(constant_id = 11) const uint FIRST_TYPE = F32;
layout(constant_id = 12) const uint FIRST_ACCESS = STRIDED;

Four readTerms(uint at) {
    Four own = readX(at);
    at = at < end ? at : start;
    Address place = placeIn(p.first, p.firstStrides, at, FIRST_TYPE);
    Four other = readFour(place, p.firstStrides.x, p.lineLength - at, FIRST_TYPE, FIRST_ACCESS);
    UNROLL for (uint i = 0; i < 4; i++)
        own.low[i] = floatBitsToUint(widen(own.low[i], X_TYPE) * widen(other.low[i], FIRST_TYPE));
    return own;
}
#else
#define readTerms readX
#endif

void main() {
    findSegment();
    Shared total = NOTHING;
    FOR_EACH_BATCH(first) {
        Four fours[TURNS];
        FOR_EACH_TURN(turn) fours[turn] = readTerms(placeOf(first, turn));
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
