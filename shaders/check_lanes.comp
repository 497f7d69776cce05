#version 460
// Multiplies one pair of fragments, so that the host can check lib/fragments.glsl against a known answer.
#include "lib/common.glsl"
#include "lib/fragments.glsl"

layout(push_constant) uniform Arguments { Address a, b, sums; } p;  // 4, 2 and 4 words for each lane

void main() {
    uint lane = gl_SubgroupInvocationID;
    uvec4 a = Words4(p.a).at[lane];
    FragmentSums sums = multiplyAdd(fragmentA(a.xy, a.zw), fragmentB(Words2(p.b).at[lane]), fragmentSums(vec4(0)));
    Words4Out(p.sums).at[lane] = floatBitsToUint(sumsOf(sums));
}
