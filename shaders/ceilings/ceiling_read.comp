#version 460
// Reads memory once and does next to nothing with it: the least time for any kernel that reads as much.
#include "lib/common.glsl"

layout(constant_id = 1) const uint LOADS = 4;  // of 16 bytes, by each thread

layout(push_constant) uniform Arguments { Address data, found; uint groups, wanted; } p;

void main() {
    if (groupIndex() >= p.groups) return;
    uint first = groupIndex() * LOADS * THREADS + gl_LocalInvocationIndex;
    uvec4 mixed = uvec4(0);
    UNROLL for (uint i = 0; i < LOADS; i++) mixed ^= Words4(p.data).at[first + i * THREADS];
    // A store that hardly ever happens keeps the loads alive, and adds no traffic.
    if ((mixed.x ^ mixed.y ^ mixed.z ^ mixed.w) == p.wanted) WordsOut(p.found).at[0] = p.wanted;
}
