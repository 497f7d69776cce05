#version 460
// y = in0[in1, in2, ...], or the reverse. An index out of range reads zero, and writes nothing.
// After the outer axes, the table has the size and stride of each axis of in0 that an index runs along.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "general/values.glsl"
#include "general/walk.glsl"

layout(constant_id = 7) const bool SCATTERS = false;
layout(constant_id = 8) const bool SAME_INDICES = false;  // along a row, so that four elements move together

// Where element i of the four lies in in0, if its indices are in range.
bool locate(uint i, out Address place) {
    Words axes = Words(p.table + 4 * AXIS_WORDS * p.outerAxes);
    bool isInside = true;
    int64_t distance = int64_t(i) * stepOf(0);
    UNROLL for (uint slot = 1; slot < INPUTS; slot++) {
        Address address = moved(inputs[slot], int64_t(i) * stepOf(slot), typeOf(slot));
        int64_t index = valueOf(readOne(address, typeOf(slot)), typeOf(slot)).whole, size = axes.at[2 * slot - 2];
        if (index < 0) index += size;
        isInside = isInside && index >= 0 && index < size;
        distance += index * int(axes.at[2 * slot - 1]);
    }
    place = moved(inputs[0], isInside ? distance : 0, Y_TYPE);
    return isInside;
}

void main() {
    if (!findPlace(groupIndex() * THREADS + gl_LocalInvocationIndex)) return;
    Four four = SCATTERS ? readFour(y, p.yStep, count, Y_TYPE, Y_ACCESS) : Four(uvec4(0), uvec4(0));
    Address place;
    if (SAME_INDICES) {
        if (locate(0, place)) {
            if (SCATTERS) writeFour(place, stepOf(0), count, Y_TYPE, accessOf(0), four);
            else four = readFour(place, stepOf(0), count, Y_TYPE, accessOf(0));
        }
    } else {
        UNROLL for (uint i = 0; i < 4; i++) {
            if (!locate(min(i, count - 1), place) || i >= count) continue;
            if (SCATTERS) writeOne(place, Y_TYPE, bitsAt(four, i));
            else setBits(four, i, readOne(place, Y_TYPE));
        }
    }
    if (!SCATTERS) writeFour(y, p.yStep, count, Y_TYPE, Y_ACCESS, four);
}
