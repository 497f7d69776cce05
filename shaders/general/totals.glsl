// What reductions and running totals share: lines whose elements are joined by one operation.
#include "general/values.glsl"
#include "general/combine.glsl"

layout(constant_id = 7) const uint OPERATION = ADD;
layout(constant_id = 8) const bool ON_FLOATS = true;
const uint TOTAL_TYPE = ON_FLOATS ? F32 : I64;

// The largest or least float is found among integers that have the same order, which takes a quarter of the steps.
#define BY_ORDER (ON_FLOATS && (OPERATION == MAXIMUM || OPERATION == MINIMUM))

#define Shared uvec2
#define NOTHING totalOf(neutral(OPERATION, ON_FLOATS))

// It undoes itself.
uint inOrder(uint bits) { return bits ^ (uint(int(bits) >> 31) >> 1); }

Shared totalOf(Value value) {
    uvec2 bits = storedBits(value, TOTAL_TYPE);
    if (BY_ORDER) bits.x = !isNaN(value.real) ? inOrder(bits.x) : OPERATION == MAXIMUM ? ~SIGN_BIT : SIGN_BIT;
    return bits;
}

Value valueOfTotal(Shared total) { return valueOf(BY_ORDER ? uvec2(inOrder(total.x), 0) : total, TOTAL_TYPE); }

Shared join(Shared a, Shared b) {
    if (BY_ORDER) return uvec2(OPERATION == MAXIMUM ? max(int(a.x), int(b.x)) : min(int(a.x), int(b.x)), 0);
    return totalOf(combine(OPERATION, ON_FLOATS, valueOfTotal(a), valueOfTotal(b)));
}

#include "general/lines.glsl"

#ifdef PRODUCTS
#define TERM_TYPE F32
#else
#define TERM_TYPE X_TYPE
#endif

// Element i of the four at a place in the line.
Shared termOf(Four four, uint at, uint i) {
    return isInLine(at, i) ? totalOf(valueOf(bitsAt(four, i), TERM_TYPE)) : NOTHING;
}
