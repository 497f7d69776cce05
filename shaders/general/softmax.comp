#version 460
// The softmax of each line, or its logarithm. A line of nothing but -inf gives NaN, as does one with NaN or +inf.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "general/values.glsl"
#include "general/functions.glsl"

layout(constant_id = 7) const bool LOGARITHM = false;

const float LOWEST = -3.40282347e38;

// A largest element, and a sum.
#define Shared vec2

Shared join(Shared a, Shared b) { return vec2(max(a.x, b.x), a.y + b.y); }

#include "general/lines.glsl"
#include "general/reals.glsl"

vec4 weightsOf(vec4 values, float largest) {
    UNROLL for (uint i = 0; i < 4; i++) values[i] = isNaN(values[i]) ? values[i] : exponential(values[i] - largest);
    return values;
}

void main() {
    isCoarse = Y_TYPE == F16;
    findSegment();
    holdLine();
    vec4 tops = vec4(LOWEST);
    FOR_EACH_BATCH(first) {
        readyReals(first);
        FOR_EACH_TURN(turn) tops = max(tops, reals[turn]);
    }
    float largest = joinLanes(vec2(max(max(tops.x, tops.y), max(tops.z, tops.w)), 0)).x, sum = 0;
    const bool KEEPS_WEIGHTS = HOLDS_LINE && !LOGARITHM;
    FOR_EACH_BATCH(first) {
        readyReals(first);
        FOR_EACH_TURN(turn) {
            vec4 weights = weightsOf(reals[turn], largest);
            sum += sumOf(weights, placeOf(first, turn));
            if (KEEPS_WEIGHTS) reals[turn] = weights;
        }
    }
    sum = joinLanes(vec2(0, sum)).y;
    bool isSpoiled = isZero(sum) || !isFinite(largest) || !isFinite(sum);
    float logSum = logarithm(sum, LN_2, 1), share = 1 / sum;
    FOR_EACH_BATCH(first) {
        readyReals(first);
        FOR_EACH_TURN(turn) {
            precise vec4 logarithms = reals[turn] - largest - logSum;
            vec4 shares = (KEEPS_WEIGHTS ? reals[turn] : weightsOf(reals[turn], largest)) * share;
            writeReals(placeOf(first, turn), isSpoiled ? vec4(NOT_A_NUMBER) : LOGARITHM ? logarithms : shares);
        }
    }
}
