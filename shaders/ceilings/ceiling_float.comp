#version 460
// Multiplies and adds float32 values that stay in registers: the most that a kernel can do without matrices.
#include "lib/common.glsl"

// operands: nine vectors of four. sums: one value for each thread.
layout(push_constant) uniform Arguments { Address operands, sums; uint groups, turns; } p;

// The index depends on the thread, or a compiler could do the work once for a whole subgroup.
vec4 operand(uint i) { return uintBitsToFloat(Words4(p.operands).at[(i + gl_LocalInvocationIndex) % 9]); }

void main() {
    if (groupIndex() >= p.groups) return;
    float factor = operand(8).x;
    vec4 sums[8];
    UNROLL for (uint i = 0; i < 8; i++) sums[i] = operand(i);
    for (uint turn = 0; turn < p.turns; turn++) {
        // The term is a literal, because three operands in one register bank take two cycles, and like components
        // of vectors share a bank. Four rounds to a turn hide the loop's own instructions.
        UNROLL for (uint i = 0; i < 4 * 8; i++) sums[i % 8] = fma(sums[i % 8], vec4(factor), vec4(1));
    }
    UNROLL for (uint i = 1; i < 8; i++) sums[0] += sums[i];
    WordsOut(p.sums).at[groupIndex() * THREADS + gl_LocalInvocationIndex] = floatBitsToUint(dot(sums[0], vec4(1)));
}
