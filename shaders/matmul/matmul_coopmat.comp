#version 460
// The coopmat path on any device: both tiles go through shared memory, and the next ones are fetched into
// registers while these are multiplied. x comes from narrow_rows.comp.
#include "lib/common.glsl"
#include "lib/matrix_arrays.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"
#include "weights/weights.glsl"

layout(constant_id = 1) const uint TILE_M = 64;
layout(constant_id = 2) const uint TILE_N = 64;
layout(constant_id = 3) const uint TILE_K = 32;
layout(constant_id = 4) const uint PART_M = 32;  // one subgroup's part of the tile
layout(constant_id = 5) const uint PART_N = 32;
layout(constant_id = 6) const uint SHAPE_M = 16;  // a shape that the device advertises
layout(constant_id = 7) const uint SHAPE_N = 16;
layout(constant_id = 8) const uint SHAPE_K = 16;

#include "matmul/matmul.glsl"
#include "matmul/scaled_tile.glsl"

const uint ROW_PIECES = TILE_K / 8, PITCH = ROW_PIECES + 1;  // one spare piece keeps rows in different banks
const uint X_LOADS = (TILE_M * ROW_PIECES + THREADS - 1) / THREADS;
const uint W_LOADS = (TILE_N * ROW_PIECES + THREADS - 1) / THREADS;
const uint COUNT_M = PART_M / SHAPE_M, COUNT_N = PART_N / SHAPE_N;
const uint PARTS = TILE_M / PART_M * (TILE_N / PART_N), SHAPE_SIZE = SHAPE_M * SHAPE_N;

#define MatrixX coopmat<float16_t, gl_ScopeSubgroup, SHAPE_M, SHAPE_K, gl_MatrixUseA>
#define MatrixW coopmat<float16_t, gl_ScopeSubgroup, SHAPE_K, SHAPE_N, gl_MatrixUseB>
#define MatrixSums coopmat<Sum, gl_ScopeSubgroup, SHAPE_M, SHAPE_N, gl_MatrixUseAccumulator>

shared uvec4 xTile[TILE_M * PITCH], wTile[TILE_N * PITCH];
shared Sum partSums[PARTS * SHAPE_SIZE];

uvec4 nextX[X_LOADS];
Piece nextW[W_LOADS];
float gains[W_LOADS];
MatrixSums sums[COUNT_M * COUNT_N];  // up to 8

uint loadRow(uint load) { return (gl_LocalInvocationIndex + load * THREADS) / ROW_PIECES; }
uint myPiece() { return gl_LocalInvocationIndex % ROW_PIECES; }

void fetchTiles(uint k) {
    UNROLL for (uint load = 0; load < X_LOADS; load++) {
        Address row = rowAddress(p.x, tile.xRow + min(loadRow(load), tile.rows - 1), p.xStride, F16);
        nextX[load] = Words4(row).at[k / 8 + myPiece()];
    }
    UNROLL for (uint load = 0; load < W_LOADS; load++)
        nextW[load] = fetchPiece(tileWeightRow(min(loadRow(load), TILE_N - 1)), k / 8 + myPiece());
}

void stageTiles(uint k) {
    UNROLL for (uint load = 0; load < X_LOADS; load++)
        if (loadRow(load) < TILE_M) xTile[loadRow(load) * PITCH + myPiece()] = nextX[load];
    UNROLL for (uint load = 0; load < W_LOADS; load++)
        if (loadRow(load) < TILE_N)
            wTile[loadRow(load) * PITCH + myPiece()] = decodePiece(nextW[load], (k / 8 + myPiece()) % 4, gains[load]);
}

void finishMatrix(uint index, uint row, uint column) {
    uint mine = gl_SubgroupID * SHAPE_SIZE;
    EACH_OF_8(i, COUNT_M * COUNT_N,
              if (i == index) coopMatStore(sums[i], partSums, mine, SHAPE_N, gl_CooperativeMatrixLayoutRowMajor))
    subgroupBarrier();
    for (uint e = 4 * gl_SubgroupInvocationID; e < SHAPE_SIZE; e += 4 * gl_SubgroupSize) {
        vec4 four = vec4(partSums[mine + e], partSums[mine + e + 1], partSums[mine + e + 2], partSums[mine + e + 3]);
        finishScaledFour(row + e / SHAPE_N, column + e % SHAPE_N, four);
    }
    subgroupBarrier();
}

void main() {
    if (!findTile()) return;
    uint partM = gl_SubgroupID / (TILE_N / PART_N) * PART_M, partN = gl_SubgroupID % (TILE_N / PART_N) * PART_N;
    fetchTiles(tile.kFirst);
    UNROLL for (uint load = 0; load < W_LOADS; load++)
        gains[load] = gainOf(weightExponent(min(loadRow(load), TILE_N - 1)));
    loadTable();
    loadWeightShifts();
    loadActivationShifts();
    UNROLL for (uint i = 0; i < COUNT_M * COUNT_N; i++) sums[i] = MatrixSums(0);

    [[dont_unroll]] for (uint k = tile.kFirst; k < tile.kEnd; k += TILE_K) {
        stageTiles(k);
        barrier();
        if (k + TILE_K < tile.kEnd) fetchTiles(k + TILE_K);
        UNROLL for (uint piece = 0; piece < ROW_PIECES; piece += SHAPE_K / 8) {
            MatrixX x[COUNT_M];
            UNROLL for (uint i = 0; i < COUNT_M; i++)
                coopMatLoad(x[i], xTile, (partM + i * SHAPE_M) * PITCH + piece, PITCH,
                            gl_CooperativeMatrixLayoutRowMajor);
            UNROLL for (uint j = 0; j < COUNT_N; j++) {
                MatrixW w;
                coopMatLoad(w, wTile, (partN + j * SHAPE_N) * PITCH + piece, PITCH,
                            gl_CooperativeMatrixLayoutColumnMajor);
                UNROLL for (uint i = 0; i < COUNT_M; i++)
                    sums[i * COUNT_N + j] = coopMatMulAdd(x[i], w, sums[i * COUNT_N + j]);
            }
        }
        barrier();
    }

    [[dont_unroll]] for (uint i = 0; i < COUNT_M * COUNT_N; i++)
        finishMatrix(i, partM + i / COUNT_N * SHAPE_M, partN + i % COUNT_N * SHAPE_N);
}
