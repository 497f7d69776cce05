#version 460
// y is the gradient of x through a norm of each line. `first` is the gradient of the norm's result, and `second` its
// contiguous weight. A layer norm comes with its `means` and `scales`. An RMS norm finds its scale, with `number` as epsilon.
// `first` and `normed` lie as y does. `normed` gets the normed x in float32, for the sum that gives the weight's gradient.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "general/values.glsl"
#include "general/functions.glsl"

layout(constant_id = 7) const uint WEIGHT_TYPE = ABSENT;
layout(constant_id = 8) const bool IS_CENTRED = false;
layout(constant_id = 9) const bool GIVES_NORMED = false;
layout(constant_id = 12) const uint FIRST_TYPE = F32;

#define Shared vec2

Shared join(Shared a, Shared b) { return a + b; }

#include "general/lines.glsl"
#include "general/reals.glsl"

vec4 weighedGradient(uint at) {
    at = at < end ? at : 0;
    Four four = readFour(placeIn(p.first, p.yStrides, at, FIRST_TYPE), p.yStrides.x, p.lineLength - at, FIRST_TYPE, Y_ACCESS);
    return realsOf(four, FIRST_TYPE) * readBeside(p.second, at, WEIGHT_TYPE, 1);
}

void main() {
    findSegment();
    holdLine();
    float count = float(p.lineLength), mean = IS_CENTRED ? loadOne(p.means, line.y, F32) : 0;
    Shared sums = vec2(0);
    FOR_EACH_BATCH(first) {
        readyReals(first);
        FOR_EACH_TURN(turn) {
            uint at = placeOf(first, turn);
            vec4 x = reals[turn] - mean, gradient = weighedGradient(at);
            sums += vec2(sumOf(gradient * x, at), sumOf(IS_CENTRED ? gradient : x * x, at));
        }
    }
    sums = joinLanes(sums) / count;
    float scale = IS_CENTRED ? loadOne(p.scales, line.y, F32) : inversesqrt(sums.y + p.number);
    float slope = sums.x * scale, offset = IS_CENTRED ? sums.y : 0;
    FOR_EACH_BATCH(first) {
        readyReals(first);
        FOR_EACH_TURN(turn) {
            uint at = placeOf(first, turn);
            vec4 normed = (reals[turn] - mean) * scale;
            writeReals(at, (weighedGradient(at) - offset - normed * slope) * scale);
            if (GIVES_NORMED && at < end) {
                Four four = Four(floatBitsToUint(normed), uvec4(0));
                writeFour(placeIn(p.normed, p.yStrides, at, F32), p.yStrides.x, end - at, F32, Y_ACCESS, four);
            }
        }
    }
}
