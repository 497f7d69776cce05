#version 460
// The coopmat2 path with no decode callback: the tiles are decoded into shared memory, and a workgroup-scope matrix
// is loaded from there. The weights are operand A, so the sums are y's tile transposed.
#extension GL_NV_cooperative_matrix2 : require
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"
#include "weights/weights.glsl"

layout(constant_id = 1) const uint TILE_M = 128;
layout(constant_id = 2) const uint TILE_N = 128;
layout(constant_id = 3) const uint TILE_K = 32;

const uint LEAST_PIECES = 1;

#define W_PLACE(j) (j)
#include "matmul/matmul.glsl"
#include "matmul/scaled_tile.glsl"
#include "matmul/shared_tiles.glsl"

#define MatrixSums coopmat<Sum, gl_ScopeWorkgroup, TILE_N, TILE_M, gl_MatrixUseAccumulator>

Sum finishElement(const in uint j, const in uint i, const in Sum sum) {
    if (i < tile.rows && (!RAGGED || tile.column + j < p.n))
        finishTileOne(i, j, finalSum(i, j, float(sum), xShifts[i] + wShifts[j]));
    return sum;
}

void main() {
    if (!findTile()) return;
    startTiles();
    MatrixSums sums = MatrixSums(0);
    [[dont_unroll]] for (uint k = tile.kFirst; k < tile.kEnd; k += TILE_K) {
        uint start = readyTiles(k);
        coopmat<float16_t, gl_ScopeWorkgroup, TILE_N, TILE_K, gl_MatrixUseA> w;
        coopmat<float16_t, gl_ScopeWorkgroup, TILE_K, TILE_M, gl_MatrixUseB> x;
        coopMatLoad(w, tiles, start + W_AT, PITCH, gl_CooperativeMatrixLayoutRowMajor);
        coopMatLoad(x, tiles, start, PITCH, gl_CooperativeMatrixLayoutColumnMajor);
        sums = coopMatMulAdd(w, x, sums);
    }
    coopMatPerElementNV(sums, sums, finishElement);
}
