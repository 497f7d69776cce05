#version 460
// Depthwise convolution and pooling. A run's windows overlap, and the compiler loads what they share only once.
// To weigh, `first` is the contiguous weights and `second` the bias; the mode's number is y's channels for each of x's.
// For the largest, `first` gets its index in the channel, in int64 and with y's strides.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "general/values.glsl"
#include "windows/grid.glsl"
#include "windows/window.glsl"

layout(constant_id = 8) const uint FIRST_TYPE = ABSENT;
layout(constant_id = 9) const uint BIAS_TYPE = ABSENT;
layout(constant_id = 19) const uint UNROLLED = 1;  // taps along the run, up to 8

float results[RUN];
uint indices[RUN];

// As in PyTorch, a tie goes to the first, and the last NaN beats all.
void keepLargest(uint r, float value, uint index) {
    int own = rankOf(value), best = rankOf(results[r]);
    if (own < best || (own == best && (index < indices[r]) == isNaN(value))) return;
    results[r] = value;
    indices[r] = index;
}

// `column` is the address in x of row 0, below which `corner` lies.
void takeTap(Address column, uvec3 corner, uvec3 tap) {
    if (TAPS_Y % UNROLLED != 0 && tap.y >= TAPS_Y) return;
    Address weights = rowAddress(p.first, channel, TAPS_X * TAPS_Y * TAPS_Z, FIRST_TYPE);
    float weight = MODE == WEIGHS ? loadOne(weights, indexOf(tap, TAPS), FIRST_TYPE) : 1;
    UNROLL for (uint r = 0; r < RUN; r++) {
        uint row = corner.y + (r * STRIDE_Y + tap.y * DILATION_Y);
        float value = loadOne(moved(column, int(min(row, p.xSize.y - 1)) * p.xStrides.y, X_TYPE), 0, X_TYPE);
        if (MODE != LARGEST) results[r] = fma(row < p.xSize.y ? value : 0, weight, results[r]);
        else if (row < p.xSize.y) keepLargest(r, value, indexOf(uvec3(corner.x, row, corner.z), p.xSize.xyz));
    }
}

void main() {
    if (!findPlace()) return;
    float start = MODE == LARGEST ? MINUS_INFINITY : BIAS_TYPE == ABSENT ? 0 : loadOne(p.second, channel, BIAS_TYPE);
    UNROLL for (uint r = 0; r < RUN; r++) {
        results[r] = start;
        indices[r] = ~0u;
    }
    Address plane = moved(p.x, placeInX(uvec3(0), MODE == WEIGHS ? channel / p.numbers.w : channel), X_TYPE);
    [[dont_unroll]] for (uint across = 0; across < TAPS_X * TAPS_Z; across++) {
        uvec3 tap = uvec3(across % TAPS_X, 0, across / TAPS_X), corner = cornerOf(place) + tap * DILATION;
        if (corner.x >= p.xSize.x || corner.z >= p.xSize.z) continue;
        Address column = moved(plane, int(corner.x) * p.xStrides.x + int(corner.z) * p.xStrides.z, X_TYPE);
        [[dont_unroll]] for (uint first = 0; first < TAPS_Y; first += UNROLLED) {
            EACH_OF_8(i, UNROLLED, takeTap(column, corner, tap + uvec3(0, (TAPS_Y > UNROLLED ? first : 0) + i, 0)))
        }
    }
    UNROLL for (uint r = 0; r < RUN; r++) {
        storeY(r, MODE == AVERAGES ? results[r] / divisorOf(place + uvec3(0, r, 0), p.xSize.xyz) : results[r]);
        if (MODE == LARGEST && FIRST_TYPE != ABSENT && existsInY(r))
            Words2Out(p.first + Address(8 * placeInY(r))).at[0] = uvec2(indices[r], int(indices[r]) >> 31);
    }
}
