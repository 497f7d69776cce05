#version 460
// A group norm's two passes. The first gives each segment's count, mean and sum of squared distances from it. In the
// second a line is one channel: it joins its group's parts, and scales itself. `first` and `second` are weight and bias.
#define IN_GROUPS
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/activation.glsl"
#include "general/values.glsl"

layout(constant_id = 7) const uint WEIGHT_TYPE = ABSENT;
layout(constant_id = 8) const uint BIAS_TYPE = ABSENT;
layout(constant_id = 9) const bool SCALES = false;
layout(constant_id = 12) const bool GIVES_STATISTICS = false;
// For a batch norm with the channels first, a group is one channel of every image.
layout(constant_id = 13) const bool ACROSS_BATCH = false;
// Or else there is no first pass: `means` and `scales` give each channel's mean and variance, in this type.
layout(constant_id = 14) const uint GIVEN_TYPE = ABSENT;

#define Shared vec3

// Chan's rule, which loses no digits to a large mean.
Shared join(Shared a, Shared b) {
    float count = a.x + b.x, share = b.x / max(count, 1), distance = b.y - a.y;
    return vec3(count, a.x == 0 ? b.y : a.y + distance * share, a.z + b.z + distance * a.x * share * distance);
}

#include "general/lines.glsl"
#include "general/reals.glsl"

void measureSegment() {
    Shared total = vec3(0);
    FOR_EACH_BATCH(first) {
        readReals(first);
        Shared own = vec3(0);
        FOR_EACH_TURN(turn) own.xy += vec2(sumOf(vec4(1), placeOf(first, turn)), sumOf(reals[turn], placeOf(first, turn)));
        own.y /= own.x;
        FOR_EACH_TURN(turn) own.z += sumOf((reals[turn] - own.y) * (reals[turn] - own.y), placeOf(first, turn));
        total = join(total, own);
    }
    total = joinLanes(total);
    uint part = (line.y * p.inner + line.x) * p.segments + segment;
    if (exists && lane == 0) Words4Out(p.parts).at[part] = uvec4(floatBitsToUint(total), 0);
}

Shared totalOf(uint group) {
    Shared total = vec3(0);
    for (uint part = lane; part < p.groupParts; part += ALONG)
        total = join(total, uintBitsToFloat(Words4(p.parts).at[group * p.groupParts + part].xyz));
    return joinLanes(total);
}

void scaleSegment() {
    uint channel = line.y * p.inner + line.x, group = channel / p.groupSize;
    Shared total = GIVEN_TYPE == ABSENT ? totalOf(group)
                                        : vec3(1, loadOne(p.means, line.x, GIVEN_TYPE), loadOne(p.scales, line.x, GIVEN_TYPE));
    float mean = total.y, scale = inversesqrt(total.z / total.x + p.number);
    if (GIVES_STATISTICS && exists && lane == 0 && segment == 0 && channel % p.groupSize == 0) {
        storeOne(p.means, group, F32, mean);
        storeOne(p.scales, group, F32, scale);
    }
    if (WEIGHT_TYPE != ABSENT) scale *= loadOne(p.first, line[int(ACROSS_BATCH)], WEIGHT_TYPE);
    float bias = BIAS_TYPE == ABSENT ? 0 : loadOne(p.second, line[int(ACROSS_BATCH)], BIAS_TYPE);
    FOR_EACH_BATCH(first) {
        readReals(first);
        FOR_EACH_TURN(turn) {
            precise vec4 y = (reals[turn] - mean) * scale + bias;
            writeReals(placeOf(first, turn), vec4(activate(y.x), activate(y.y), activate(y.z), activate(y.w)));
        }
    }
}

void main() {
    findSegment();
    if (SCALES) scaleSegment();
    else measureSegment();
}
