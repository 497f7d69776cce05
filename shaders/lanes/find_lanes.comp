#version 460
// Reports which element of each matrix a lane holds, and multiplies by what it saw. vkgemm/_engine/lanes.py reads it.
#include "lib/common.glsl"

layout(constant_id = 1) const uint M = 16;
layout(constant_id = 2) const uint N = 8;
layout(constant_id = 3) const uint K = 16;

// For each lane, four lists of up to 16: the places of its elements of A, B and the sums, and its products.
layout(push_constant) uniform Arguments { Address report; } p;

// An element's place is 16 * row + column.
shared float16_t operandPlaces[256];
shared Sum sumPlaces[256];

void report(uint list, int element, float value) {
    if (element < 16) WordsOut(p.report).at[gl_SubgroupInvocationID * 64 + list * 16 + element] = int(value);
}

// Small whole numbers, so that float16 sums are exact.
float16_t testValue(float16_t place, int period) { return float16_t(int(place) * int(place) % period - period / 2); }

void main() {
    for (uint i = gl_LocalInvocationIndex; i < 256; i += THREADS) {
        operandPlaces[i] = float16_t(i);
        sumPlaces[i] = Sum(i);
    }
    barrier();
    coopmat<float16_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA> a;
    coopmat<float16_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB> b;
    coopmat<Sum, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator> sums;
    coopMatLoad(a, operandPlaces, 0, 16, gl_CooperativeMatrixLayoutRowMajor);
    coopMatLoad(b, operandPlaces, 0, 16, gl_CooperativeMatrixLayoutRowMajor);
    coopMatLoad(sums, sumPlaces, 0, 16, gl_CooperativeMatrixLayoutRowMajor);
    UNROLL for (int i = 0; i < a.length(); i++) {
        report(0, i, a[i]);
        a[i] = testValue(a[i], 11);
    }
    UNROLL for (int i = 0; i < b.length(); i++) {
        report(1, i, b[i]);
        b[i] = testValue(b[i], 13);
    }
    UNROLL for (int i = 0; i < sums.length(); i++) {
        report(2, i, sums[i]);
        sums[i] = Sum(i);
    }
    sums = coopMatMulAdd(a, b, sums);
    UNROLL for (int i = 0; i < sums.length(); i++) report(3, i, sums[i]);
}
