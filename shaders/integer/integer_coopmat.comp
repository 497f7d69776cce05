#version 460
// The coopmat path for int8, in a shape that the device advertises. Sums reach their lanes through shared memory.
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#include "lib/common.glsl"
#include "lib/matrix_arrays.glsl"

layout(constant_id = 1) const uint TILE_M = 64;
layout(constant_id = 2) const uint TILE_N = 64;
layout(constant_id = 4) const uint PART_M = 32;  // one subgroup's part of the tile
layout(constant_id = 5) const uint PART_N = 32;
layout(constant_id = 6) const uint SHAPE_M = 16;
layout(constant_id = 7) const uint SHAPE_N = 16;
layout(constant_id = 8) const uint SHAPE_K = 32;

#include "integer/integers.glsl"
#include "integer/integer_tiles.glsl"

const uint COUNT_M = PART_M / SHAPE_M, COUNT_N = PART_N / SHAPE_N, COUNT = COUNT_M * COUNT_N;  // up to 8
const uint PARTS = TILE_M / PART_M * (TILE_N / PART_N), SHAPE_SIZE = SHAPE_M * SHAPE_N;
const uint LANES = THREADS / PARTS, LANE_SUMS = SHAPE_SIZE / LANES;

#define MatrixX coopmat<int8_t, gl_ScopeSubgroup, SHAPE_M, SHAPE_K, gl_MatrixUseA>
#define MatrixW coopmat<int8_t, gl_ScopeSubgroup, SHAPE_K, SHAPE_N, gl_MatrixUseB>
#define MatrixSums coopmat<int, gl_ScopeSubgroup, SHAPE_M, SHAPE_N, gl_MatrixUseAccumulator>

shared int partSums[PARTS * SHAPE_SIZE];

uint partM, partN;
MatrixSums sums[COUNT];
Total totals[BLOCKED ? COUNT * LANE_SUMS : 1];

uint laneElement(uint e) { return e * LANES + gl_SubgroupInvocationID; }
uint rowOf(uint matrix, uint e) { return partM + matrix / COUNT_N * SHAPE_M + laneElement(e) / SHAPE_N; }
uint columnOf(uint matrix, uint e) { return partN + matrix % COUNT_N * SHAPE_N + laneElement(e) % SHAPE_N; }
int laneSum(uint e) { return partSums[gl_SubgroupID * SHAPE_SIZE + laneElement(e)]; }

void shareMatrix(uint matrix) {
    subgroupBarrier();
    coopMatStore(sums[matrix], partSums, gl_SubgroupID * SHAPE_SIZE, SHAPE_N, gl_CooperativeMatrixLayoutRowMajor);
    subgroupBarrier();
}

void addBlock(uint matrix, uint first) {
    shareMatrix(matrix);
    UNROLL for (uint e = 0; e < LANE_SUMS; e++) {
        Total total = totalOf(laneSum(e), rowOf(matrix, e), columnOf(matrix, e), first);
        totals[matrix * LANE_SUMS + e] = addTotals(totals[matrix * LANE_SUMS + e], total);
    }
    sums[matrix] = MatrixSums(0);
}

void shareTotals(uint matrix) {
    if (BLOCKED) {
        UNROLL for (uint e = 0; e < LANE_SUMS; e++)
            partSums[gl_SubgroupID * SHAPE_SIZE + laneElement(e)] = totals[matrix * LANE_SUMS + e];
    } else {
        shareMatrix(matrix);
    }
}

void multiplyTiles() {
    UNROLL for (uint eight = 0; eight < TILE_K / 8; eight += SHAPE_K / 8) {
        MatrixX x[COUNT_M];
        UNROLL for (uint i = 0; i < COUNT_M; i++)
            coopMatLoad(x[i], xTile, (partM + i * SHAPE_M) * PITCH + eight, PITCH, gl_CooperativeMatrixLayoutRowMajor);
        UNROLL for (uint j = 0; j < COUNT_N; j++) {
            MatrixW w;
            coopMatLoad(w, wTile, (partN + j * SHAPE_N) * PITCH + eight, PITCH, gl_CooperativeMatrixLayoutColumnMajor);
            UNROLL for (uint i = 0; i < COUNT_M; i++)
                sums[i * COUNT_N + j] = coopMatMulAdd(x[i], w, sums[i * COUNT_N + j]);
        }
    }
}

void main() {
    if (!findTile()) return;
    partM = gl_SubgroupID / (TILE_N / PART_N) * PART_M;
    partN = gl_SubgroupID % (TILE_N / PART_N) * PART_N;
    fetchTiles(tile.kFirst);
    UNROLL for (uint i = 0; i < COUNT; i++) sums[i] = MatrixSums(0);
    UNROLL for (uint i = 0; i < totals.length(); i++) totals[i] = 0;

    [[dont_unroll]] for (uint first = tile.kFirst; first < tile.kEnd; first = stretchEnd(first)) {
        [[dont_unroll]] for (uint k = first; k < stretchEnd(first); k += TILE_K) {
            advanceTiles(k);
            multiplyTiles();
        }
        if (BLOCKED) { EACH_OF_8(matrix, COUNT, addBlock(matrix, first)) }
    }

    [[dont_unroll]] for (uint matrix = 0; matrix < COUNT; matrix++) {
        EACH_OF_8(i, COUNT, if (i == matrix) shareTotals(i))
        UNROLL for (uint e = 0; e < LANE_SUMS; e++) finishTotal(rowOf(matrix, e), columnOf(matrix, e), laneSum(e));
    }
}
