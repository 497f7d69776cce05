#version 460
// Multiplies float16 matrices that stay in registers: the most that a kernel can get from the matrix units.
#include "lib/common.glsl"

layout(constant_id = 1) const uint SHAPE_M = 16;  // a shape that the device advertises
layout(constant_id = 2) const uint SHAPE_N = 16;
layout(constant_id = 3) const uint SHAPE_K = 16;

// operands: six matrices. sums: one matrix for each subgroup.
layout(push_constant) uniform Arguments { Address operands, sums; uint groups, turns; } p;

layout(buffer_reference, buffer_reference_align = 16) readonly buffer Halves { float16_t at[]; };
layout(buffer_reference, buffer_reference_align = 16) buffer Floats { float at[]; };

#define MatrixA coopmat<float16_t, gl_ScopeSubgroup, SHAPE_M, SHAPE_K, gl_MatrixUseA>
#define MatrixB coopmat<float16_t, gl_ScopeSubgroup, SHAPE_K, SHAPE_N, gl_MatrixUseB>
#define MatrixSums coopmat<float, gl_ScopeSubgroup, SHAPE_M, SHAPE_N, gl_MatrixUseAccumulator>

const uint A_SIZE = SHAPE_M * SHAPE_K, B_SIZE = SHAPE_K * SHAPE_N;
const int ROW_MAJOR = gl_CooperativeMatrixLayoutRowMajor, COLUMN_MAJOR = gl_CooperativeMatrixLayoutColumnMajor;

void main() {
    if (groupIndex() >= p.groups) return;
    // Eight different products, so that none waits for another and the compiler can merge none.
    MatrixA a[4];
    MatrixB b[2];
    MatrixSums sums[8];
    Halves operands = Halves(p.operands);
    UNROLL for (uint i = 0; i < 4; i++) coopMatLoad(a[i], operands.at, i * A_SIZE, SHAPE_K, ROW_MAJOR);
    UNROLL for (uint i = 0; i < 2; i++) coopMatLoad(b[i], operands.at, 4 * A_SIZE + i * B_SIZE, SHAPE_K, COLUMN_MAJOR);
    UNROLL for (uint i = 0; i < 8; i++) sums[i] = MatrixSums(0);
    for (uint turn = 0; turn < p.turns; turn++) {
        UNROLL for (uint i = 0; i < 8; i++) sums[i] = coopMatMulAdd(a[i / 2], b[i % 2], sums[i]);
    }
    UNROLL for (uint i = 1; i < 8; i++) sums[0] = sums[0] + sums[i];
    Floats target = Floats(p.sums);
    uint subgroup = groupIndex() * gl_NumSubgroups + gl_SubgroupID;
    coopMatStore(sums[0], target.at, subgroup * SHAPE_M * SHAPE_N, SHAPE_N, ROW_MAJOR);
}
