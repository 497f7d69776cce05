#version 460
// Reports which element of a 16x8x16 product's matrices each lane holds (lib/fragments.glsl).
// Every matrix is loaded from the numbers 0, 1, 2, ..., so an element's value is its row-major index.
#include "lib/common.glsl"

layout(push_constant) uniform Arguments { Address indices; } p;  // [lane][8 of A, 4 of B, 4 of the sums]

shared float16_t operandIndices[256];
shared Sum sumIndices[256];

void main() {
    for (uint i = gl_LocalInvocationIndex; i < 256; i += THREADS) {
        operandIndices[i] = float16_t(i);
        sumIndices[i] = Sum(i);
    }
    barrier();
    coopmat<float16_t, gl_ScopeSubgroup, 16, 16, gl_MatrixUseA> a;
    coopmat<float16_t, gl_ScopeSubgroup, 16, 8, gl_MatrixUseB> b;
    coopmat<Sum, gl_ScopeSubgroup, 16, 8, gl_MatrixUseAccumulator> sums;
    coopMatLoad(a, operandIndices, 0, 16, gl_CooperativeMatrixLayoutRowMajor);
    coopMatLoad(b, operandIndices, 0, 8, gl_CooperativeMatrixLayoutRowMajor);
    coopMatLoad(sums, sumIndices, 0, 8, gl_CooperativeMatrixLayoutRowMajor);
    if (a.length() != 8 || b.length() != 4 || sums.length() != 4) return;
    WordsOut lane = WordsOut(p.indices + gl_SubgroupInvocationID * 64);
    UNROLL for (int i = 0; i < 8; i++) lane.at[i] = uint(a[i]);
    UNROLL for (int i = 0; i < 4; i++) {
        lane.at[8 + i] = uint(b[i]);
        lane.at[12 + i] = uint(sums[i]);
    }
}
