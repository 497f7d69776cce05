// Stands in for subgroups of EMULATED_LANES. Every exchange is a workgroup barrier, so all subgroups must take the
// same number of steps.

#define LANE (gl_LocalInvocationIndex % EMULATED_LANES)
#define SUBGROUP (gl_LocalInvocationIndex / EMULATED_LANES)

shared uvec4 exchanged[THREADS];

uvec4 emulatedShuffle(uvec4 value, uint lane) {
    barrier();
    exchanged[gl_LocalInvocationIndex] = value;
    barrier();
    return exchanged[SUBGROUP * EMULATED_LANES + lane];
}

uint emulatedShuffle(uint value, uint lane) { return emulatedShuffle(uvec4(value), lane).x; }
uvec4 emulatedShuffleXor(uvec4 value, uint mask) { return emulatedShuffle(value, LANE ^ mask); }
uvec2 emulatedShuffleXor(uvec2 value, uint mask) { return emulatedShuffleXor(value.xyxy, mask).xy; }
uint emulatedShuffleXor(uint value, uint mask) { return emulatedShuffle(value, LANE ^ mask); }
float emulatedShuffleXor(float value, uint mask) { return uintBitsToFloat(emulatedShuffle(floatBitsToUint(value), LANE ^ mask)); }

uint emulatedMax(uint value) {
    for (uint mask = 1; mask < EMULATED_LANES; mask *= 2) value = max(value, emulatedShuffle(value, LANE ^ mask));
    return value;
}

vec3 emulatedAdd(vec3 values) {
    for (uint mask = 1; mask < EMULATED_LANES; mask *= 2)
        values += uintBitsToFloat(emulatedShuffleXor(floatBitsToUint(values.xyzz), mask)).xyz;
    return values;
}
