#version 460
// y = (x - mean) / sqrt(variance + number) * first + second, for each line. `first` and `second` are contiguous.
// With STATISTICS it also gives each line's mean, and one over its root.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "general/values.glsl"
#include "general/functions.glsl"

layout(constant_id = 7) const uint WEIGHT_TYPE = ABSENT;
layout(constant_id = 8) const uint BIAS_TYPE = ABSENT;

// Two sums, and a largest size.
#define Shared vec3

Shared join(Shared a, Shared b) { return vec3(a.xy + b.xy, max(a.z, b.z)); }

#include "general/lines.glsl"
#include "general/reals.glsl"

void main() {
    findSegment();
    holdLine();
    float count = float(p.lineLength), shrink = twoTo(-40);
    Shared sums = vec3(0);
    FOR_EACH_BATCH(first) {
        readyReals(first);
        FOR_EACH_TURN(turn) {
            uint at = placeOf(first, turn);
            precise vec4 shrunk = reals[turn] * shrink, sizes = abs(reals[turn]);
            float size = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
            sums = join(sums, vec3(sumOf(reals[turn], at), X_TYPE == F16 ? vec2(0) : vec2(sumOf(shrunk, at), size)));
        }
    }
    sums = joinLanes(sums);
    // The line is scaled to about 1, so that its squares stay in range. Those of float16 always do.
    float gain = X_TYPE == F16 ? 1 : twoTo(-23 - lastPlaceOf(max(sums.z, sqrt(p.number))));
    precise float rough = X_TYPE != F16 && sums.z > 1e20 ? sums.y / count * (gain / shrink) : sums.x * gain / count;

    // Distances from a rough mean lose no digits to a large one, and their own mean mends it.
    sums = vec3(0);
    FOR_EACH_BATCH(first) {
        readyReals(first);
        FOR_EACH_TURN(turn) {
            precise vec4 distances = reals[turn] * gain - rough;
            sums.xy += vec2(sumOf(distances, placeOf(first, turn)), sumOf(distances * distances, placeOf(first, turn)));
        }
    }
    sums = joinLanes(sums);
    precise float mend = quotient(sums.x, count), variance = max(sums.y / count - mend * mend, 0);
    precise float spread = variance + p.number * gain * gain;
    float scale = isZero(spread) ? (isZero(p.number) ? NOT_A_NUMBER : 0) : inversesqrt(spread);
#ifdef STATISTICS
    if (exists && lane == 0) {
        storeOne(p.means, line.y, F32, quotient(rough + mend, gain));
        storeOne(p.scales, line.y, F32, isZero(spread) ? inversesqrt(p.number) : scale * gain);
    }
#endif
    FOR_EACH_BATCH(first) {
        readyReals(first);
        FOR_EACH_TURN(turn) {
            uint at = placeOf(first, turn);
            precise vec4 unit = (reals[turn] * gain - rough - mend) * scale;
            writeReals(at, unit * readBeside(p.first, at, WEIGHT_TYPE, 1) + readBeside(p.second, at, BIAS_TYPE, 0));
        }
    }
}
