// What the kernels that go token by token share. A workgroup has COLUMNS lines of a state, each DK long, and an
// invocation holds one of a line's SLICES. Operands pass through shared memory a TILE of tokens at a time, while the
// next tile loads.

layout(constant_id = 5) const uint DK = 128;
layout(constant_id = 7) const uint SLICES = 4;
layout(constant_id = 8) const uint COLUMNS = 32;  // THREADS / SLICES
layout(constant_id = 9) const uint TILE = 8;
layout(constant_id = 11) const bool ALIGNED = false;  // lines can be read in fours
// Intel's registers have no room for the next tile, so other workgroups fill the wait there.
layout(constant_id = 30) const bool FETCHES_AHEAD = true;

const uint HELD = (DK + 4 * SLICES - 1) / (4 * SLICES);  // fours in a slice
const uint FOURS = HELD * SLICES;  // in a key, with zeros after DK
const uint LOADERS = SLICES * COLUMNS / TILE;  // invocations that load each token
const uint KEY_LOADS = (FOURS + LOADERS - 1) / LOADERS, VALUE_LOADS = (COLUMNS + LOADERS - 1) / LOADERS;

shared vec4 queries[TILE][FOURS], keys[TILE][FOURS];

uint loadedToken() { return gl_LocalInvocationIndex / LOADERS; }
uint loadedPlace(uint turn) { return gl_LocalInvocationIndex % LOADERS + turn * LOADERS; }

uint fetchOne(Address array, uint index, uint type) { return loadField(array, index, sizeOf(type)).x; }

uvec4 fetchFour(Address lines, uint line, uint four, uint type) {
    if (ALIGNED) return loadField(lines, line * (DK / 4) + min(four, DK / 4 - 1), 4 * sizeOf(type));
    uvec4 at = line * DK + min(4 * four + uvec4(0, 1, 2, 3), DK - 1);
    return uvec4(fetchOne(lines, at.x, type), fetchOne(lines, at.y, type),
                 fetchOne(lines, at.z, type), fetchOne(lines, at.w, type));
}

vec4 widenFour(uvec4 bits, uint four, uint type) {
    vec4 wide = vec4(widen(bits.x, type), widen(bits.y, type), widen(bits.z, type), widen(bits.w, type));
    if (ALIGNED && type != F32) wide = vec4(widenTwo(bits.x, type), widenTwo(bits.y, type));
    if (4 * KEY_LOADS * LOADERS == DK) return wide;
    return mix(vec4(0), wide, lessThan(4 * four + uvec4(0, 1, 2, 3), uvec4(DK)));
}
