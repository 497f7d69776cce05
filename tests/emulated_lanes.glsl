// Stands in for 32-lane subgroups and 16x8x16 matrices, so that the direct kernels' indexing can run on lavapipe.
// Every exchange is a workgroup barrier, so all subgroups must take the same number of steps.

#define LANE (gl_LocalInvocationIndex % 32)
#define SUBGROUP (gl_LocalInvocationIndex / 32)

shared uvec4 exchanged[THREADS];

void publish(uvec4 value) {
    barrier();
    exchanged[gl_LocalInvocationIndex] = value;
    barrier();
}

uvec4 ofLane(uint lane) { return exchanged[SUBGROUP * 32 + lane]; }

uint emulatedMax(uint value) {
    publish(uvec4(value));
    for (uint lane = 0; lane < 32; lane++) value = max(value, ofLane(lane).x);
    return value;
}

float emulatedShuffleXor(float value, uint mask) {
    publish(uvec4(floatBitsToUint(value)));
    return uintBitsToFloat(ofLane(LANE ^ mask).x);
}

#define FragmentA uvec4
#define FragmentB uvec2
#define FragmentSums vec4

FragmentA fragmentA(uvec2 upper, uvec2 lower) { return uvec4(upper, lower); }
FragmentB fragmentB(uvec2 words) { return words; }
vec4 sumsOf(FragmentSums fragment) { return fragment; }
FragmentSums fragmentSums(vec4 sums) { return sums; }

#define ALONG_K true
#define ACROSS_K false
#define HALF_AT(array, first, pitch, row, column) unpackHalf2x16(array[(first) + (row) * (pitch) + (column) / 8][(column) / 2 % 4])[(column) % 2]
#define B_AT(array, first, pitch, alongK, k) (alongK ? HALF_AT(array, first, pitch, LANE / 4, k) : HALF_AT(array, first, pitch, k, LANE / 4))
#define B_PAIR(array, first, pitch, alongK, k) packHalf2x16(vec2(B_AT(array, first, pitch, alongK, k), B_AT(array, first, pitch, alongK, k + 1)))
#define LOAD_B(fragment, array, first, pitch, alongK) \
    fragment = uvec2(B_PAIR(array, first, pitch, alongK, LANE % 4 * 2), B_PAIR(array, first, pitch, alongK, LANE % 4 * 2 + 8))

float dotHalves(uvec2 a, uvec2 b) {
    return dot(vec4(unpackHalf2x16(a.x), unpackHalf2x16(a.y)), vec4(unpackHalf2x16(b.x), unpackHalf2x16(b.y)));
}

FragmentSums multiplyAdd(FragmentA a, FragmentB b, FragmentSums sums) {
    uvec4 rows[4];
    publish(a);
    for (uint quad = 0; quad < 4; quad++) rows[quad] = ofLane((LANE & ~3u) + quad);
    publish(uvec4(b, 0, 0));
    for (uint quad = 0; quad < 4; quad++) {
        uvec2 even = ofLane(LANE % 4 * 8 + quad).xy, odd = ofLane(LANE % 4 * 8 + 4 + quad).xy;
        sums += vec4(dotHalves(rows[quad].xy, even), dotHalves(rows[quad].xy, odd),
                     dotHalves(rows[quad].zw, even), dotHalves(rows[quad].zw, odd));
    }
    return sums;
}

vec3 emulatedAdd(vec3 values) {
    for (uint mask = 1; mask < 32; mask *= 2)
        for (uint i = 0; i < 3; i++) values[i] += emulatedShuffleXor(values[i], mask);
    return values;
}
