#version 460
// The softmax of each line, or its logarithm. A line of nothing but -inf gives NaN, as does one with NaN or +inf.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "general/values.glsl"
#include "general/functions.glsl"

layout(constant_id = 7) const bool LOGARITHM = false;

const float LOWEST = -3.40282347e38;

// Some elements' largest, and their sum in units of e to that.
#define Shared vec2

float weightOf(float value, float largest) { return exponential(value - largest); }

Shared join(Shared a, Shared b) {
    float largest = max(a.x, b.x);
    return vec2(largest, a.y * weightOf(a.x, largest) + b.y * weightOf(b.x, largest));
}

#include "general/lines.glsl"
#include "general/reals.glsl"

void main() {
    findSegment();
    Shared sums = vec2(LOWEST, 0);
    FOR_OWN_FOURS(at) {
        vec4 values = readReals(at);
        float largest = max(max(max(values.x, values.y), max(values.z, values.w)), sums.x);
        vec4 weights;
        UNROLL for (uint i = 0; i < 4; i++) weights[i] = isNaN(values[i]) ? values[i] : weightOf(values[i], largest);
        sums = vec2(largest, sums.y * weightOf(sums.x, largest) + sumOf(weights, at));
    }
    sums = joinLanes(sums);
    bool isSpoiled = isZero(sums.y) || !isFinite(sums.x) || !isFinite(sums.y);
    float logSum = logarithm(sums.y, LN_2, 1), share = 1 / sums.y;
    FOR_OWN_FOURS(at) {
        precise vec4 values = readReals(at), logarithms = values - sums.x - logSum;
        UNROLL for (uint i = 0; i < 4; i++) values[i] = weightOf(values[i], sums.x) * share;
        writeReals(at, isSpoiled ? vec4(NOT_A_NUMBER) : LOGARITHM ? logarithms : values);
    }
}
