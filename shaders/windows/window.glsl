// A window that slides over each channel by itself. `p.numbers` has its padding, and then a number for the mode.

const uint WEIGHS = 0, LARGEST = 1, AVERAGES = 2;  // as Mode in vkgemm/_plan/windows/sliding.py
layout(constant_id = 6) const uint MODE = WEIGHS;
layout(constant_id = 7) const bool COUNTS_PADDING = true;
layout(constant_id = 10) const uint TAPS_X = 1;
layout(constant_id = 11) const uint TAPS_Y = 1;
layout(constant_id = 12) const uint TAPS_Z = 1;
layout(constant_id = 13) const uint STRIDE_X = 1;
layout(constant_id = 14) const uint STRIDE_Y = 1;
layout(constant_id = 15) const uint STRIDE_Z = 1;
layout(constant_id = 16) const uint DILATION_X = 1;
layout(constant_id = 17) const uint DILATION_Y = 1;
layout(constant_id = 18) const uint DILATION_Z = 1;

// Arithmetic on a vector of constants would itself be a constant, which spirv-opt specializes wrongly.
uvec3 vectorOf(uint x, uint y, uint z) { return uvec3(x, y, z); }
#define TAPS vectorOf(TAPS_X, TAPS_Y, TAPS_Z)
#define STRIDE vectorOf(STRIDE_X, STRIDE_Y, STRIDE_Z)
#define DILATION vectorOf(DILATION_X, DILATION_Y, DILATION_Z)
#define PADDING p.numbers.xyz

// The first tap of a window. Before the image it wraps round to a large number.
uvec3 cornerOf(uvec3 window) { return window * STRIDE - PADDING; }

uint indexOf(uvec3 at, uvec3 size) { return at.x + size.x * (at.y + size.y * at.z); }

// What an average divides by. The mode's number overrides it.
float divisorOf(uvec3 window, uvec3 size) {
    ivec3 corner = ivec3(cornerOf(window)), margin = COUNTS_PADDING ? ivec3(PADDING) : ivec3(0);
    vec3 lengths = min(corner + ivec3(TAPS), ivec3(size) + margin) - max(corner, -margin);
    return p.numbers.w != 0 ? int(p.numbers.w) : lengths.x * lengths.y * lengths.z;
}
