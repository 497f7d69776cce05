#version 460
// Resizes an image, or gives the gradient of that. `p.numbers` has the bits of each axis's step in the original image,
// for one step in the resized one.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "windows/grid.glsl"

const uint NEAREST = 0, NEAREST_EXACT = 1, LINEAR = 2, LINEAR_BY_CORNERS = 3;  // as in vkgemm/_plan/windows/resize.py
layout(constant_id = 6) const uint MODE = NEAREST;
layout(constant_id = 7) const bool BACKWARD = false;  // x is the resized image's gradient, and y the original's

#define STEPS uintBitsToFloat(p.numbers.xyz)
#define LAST ((BACKWARD ? p.ySize.xyz : p.xSize.xyz) - 1)

// Where an element of the resized image lies in the original. The roundings are PyTorch's.
vec3 sourceOf(uvec3 at) {
    precise vec3 source = (vec3(at) + (MODE == NEAREST_EXACT || MODE == LINEAR ? 0.5 : 0)) * STEPS;
    if (MODE == LINEAR) source = max(source - 0.5, 0);
    return min(MODE < LINEAR ? floor(source) : source, vec3(LAST));
}

float resized(uvec3 at) {
    vec3 source = sourceOf(at), rest = fract(source);
    if (MODE < LINEAR) return loadX(placeInX(uvec3(source), channel));
    float sum = 0;
    UNROLL for (uint corner = 0; corner < 1 << RANK; corner++) {
        uvec3 side = uvec3(corner) >> uvec3(0, 1, 2) & 1;
        vec3 shares = mix(1 - rest, rest, bvec3(side));
        sum += shares.x * shares.y * shares.z * loadX(placeInX(min(uvec3(source) + side, LAST), channel));
    }
    return sum;
}

// It tries every element that may lie within reach, and a few more, since the bounds are rounded.
float gradientAt(uvec3 at) {
    vec3 size = vec3(p.xSize.xyz), steps = max(STEPS, 1e-20), low = vec3(at) - (MODE < LINEAR ? 0 : 1);
    uvec3 first = uvec3(clamp(low / steps * (1 - 1e-6) - 0.5, vec3(0), size));
    uvec3 end = uvec3(min((vec3(at) + (MODE == LINEAR ? 1.5 : 1)) / steps * (1 + 1e-6) + 1, size));
    end = mix(end, p.xSize.xyz, equal(at, LAST));
    float sum = 0;
    for (uint z = first.z; z < end.z; z++) {
        for (uint y = first.y; y < end.y; y++) {
            for (uint x = first.x; x < end.x; x++) {
                vec3 shares = max(1 - abs(sourceOf(uvec3(x, y, z)) - vec3(at)), 0);
                float share = shares.x * shares.y * shares.z;
                if (share > 0) sum += share * loadX(placeInX(uvec3(x, y, z), channel));
            }
        }
    }
    return sum;
}

void main() {
    if (!findPlace()) return;
    if (BACKWARD) {
        [[dont_unroll]] for (uint r = 0; r < RUN && existsInY(r); r++) storeY(r, gradientAt(place + uvec3(0, r, 0)));
        return;
    }
    float values[RUN];
    EACH_OF_8(r, RUN, values[r] = resized(place + uvec3(0, r, 0)))
    UNROLL for (uint r = 0; r < RUN; r++) storeY(r, values[r]);
}
