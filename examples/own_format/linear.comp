#version 460
// y = x @ w.T for weights in a format that vkgemm does not have: 4-bit codes into any table of 16 levels, with a
// float32 scale for each group. A workgroup makes one element of y.
#extension GL_EXT_buffer_reference : require

layout(local_size_x = 64) in;
layout(constant_id = 0) const uint GROUP = 64;  // weights that share a scale

layout(buffer_reference, buffer_reference_align = 4) buffer Floats { float at[]; };
layout(buffer_reference, buffer_reference_align = 4) buffer Words { uint at[]; };

layout(push_constant) uniform Arguments {
    Floats x, levels, scales;
    Words codes;  // eight in a word, the first in the lowest bits
    Floats y;
    uint n, k;
};

shared float sums[gl_WorkGroupSize.x];

void main() {
    uint column = gl_WorkGroupID.x, row = gl_WorkGroupID.y, me = gl_LocalInvocationIndex;
    float sum = 0;
    for (uint first = 8 * me; first < k; first += 8 * gl_WorkGroupSize.x) {
        uint word = codes.at[(column * k + first) / 8];
        float scale = scales.at[(column * k + first) / GROUP];
        for (uint i = 0; i < 8; i++) sum += x.at[row * k + first + i] * levels.at[word >> 4 * i & 15] * scale;
    }
    sums[me] = sum;
    for (uint reach = gl_WorkGroupSize.x / 2; reach > 0; reach /= 2) {
        barrier();
        if (me < reach) sums[me] += sums[me + reach];
    }
    if (me == 0) y.at[row * n + column] = sums[0];
}
