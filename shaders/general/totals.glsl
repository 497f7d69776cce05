// What reductions and running totals share: lines whose elements are joined by one operation.
#include "general/values.glsl"
#include "general/combine.glsl"

layout(constant_id = 7) const uint OPERATION = ADD;
layout(constant_id = 8) const bool ON_FLOATS = true;
const uint TOTAL_TYPE = ON_FLOATS ? F32 : I64;

#define Shared uvec2
#define NOTHING storedBits(neutral(OPERATION, ON_FLOATS), TOTAL_TYPE)

Shared join(Shared a, Shared b) {
    return storedBits(combine(OPERATION, ON_FLOATS, valueOf(a, TOTAL_TYPE), valueOf(b, TOTAL_TYPE)), TOTAL_TYPE);
}

#include "general/lines.glsl"

// Element i of the four at a place in the line.
Shared termOf(Four four, uint at, uint i) {
    return at + i < end ? storedBits(valueOf(bitsAt(four, i), X_TYPE), TOTAL_TYPE) : NOTHING;
}
