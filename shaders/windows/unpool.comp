#version 460
// Pooling's gradient. x is the result's gradient, and each element of y adds up its shares of the windows that hold it.
// For the largest, `first` is the indices that slide.comp gave, with x's strides.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "windows/grid.glsl"
#include "windows/window.glsl"

float gradientAt(uvec3 at) {
    uvec3 padded = at + PADDING, reach = (TAPS - 1) * DILATION;
    uvec3 first = (max(padded, reach) - reach + STRIDE - 1) / STRIDE, end = min(padded / STRIDE + 1, p.xSize.xyz);
    float sum = 0;
    for (uint z = first.z; z < end.z; z++) {
        for (uint y = first.y; y < end.y; y++) {
            for (uint x = first.x; x < end.x; x++) {
                int64_t window = placeInX(uvec3(x, y, z), channel);
                float gradient = loadX(window);
                if (MODE == AVERAGES) sum += gradient / divisorOf(uvec3(x, y, z), p.ySize.xyz);
                else sum += Words(p.first + Address(8 * window)).at[0] == indexOf(at, p.ySize.xyz) ? gradient : 0;
            }
        }
    }
    return sum;
}

void main() {
    if (!findPlace()) return;
    [[dont_unroll]] for (uint r = 0; r < RUN && existsInY(r); r++) storeY(r, gradientAt(place + uvec3(0, r, 0)));
}
