#version 460
// The coopmat path on any device: both tiles go through shared memory, where no lane order matters.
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

const uint COUNT_M = PART_M / SHAPE_M, COUNT_N = PART_N / SHAPE_N;
const uint SHAPE_SIZE = SHAPE_M * SHAPE_N, LEAST_PIECES = TILE_M / PART_M * (TILE_N / PART_N) * SHAPE_SIZE / 4;

#define W_PLACE(j) (j)
#include "matmul/matmul.glsl"
#include "matmul/scaled_tile.glsl"
#include "matmul/shared_tiles.glsl"

#define MatrixX coopmat<float16_t, gl_ScopeSubgroup, SHAPE_M, SHAPE_K, gl_MatrixUseA>
#define MatrixW coopmat<float16_t, gl_ScopeSubgroup, SHAPE_K, SHAPE_N, gl_MatrixUseB>
#define MatrixSums coopmat<Sum, gl_ScopeSubgroup, SHAPE_M, SHAPE_N, gl_MatrixUseAccumulator>

#ifdef HALF_SUMS
const uint PIECE_SUMS = 8;
vec4 fourSums(uvec4 words, uint e) { return widenEight(DensePiece(words, words), F16)[e / 4 % 2]; }
#else
const uint PIECE_SUMS = 4;
vec4 fourSums(uvec4 words, uint e) { return uintBitsToFloat(words); }
#endif

MatrixSums sums[COUNT_M * COUNT_N];  // up to 16

void multiplyTiles(uint xAt, uint wAt) {
    UNROLL for (uint piece = 0; piece < ROW_PIECES; piece += SHAPE_K / 8) {
        MatrixX x[COUNT_M];
        UNROLL for (uint i = 0; i < COUNT_M; i++)
            coopMatLoad(x[i], tiles, xAt + i * SHAPE_M * PITCH + piece, PITCH, gl_CooperativeMatrixLayoutRowMajor);
        UNROLL for (uint j = 0; j < COUNT_N; j++) {
            MatrixW w;
            coopMatLoad(w, tiles, wAt + j * SHAPE_N * PITCH + piece, PITCH, gl_CooperativeMatrixLayoutColumnMajor);
            UNROLL for (uint i = 0; i < COUNT_M; i++)
                sums[i * COUNT_N + j] = coopMatMulAdd(x[i], w, sums[i * COUNT_N + j]);
        }
    }
}

// The sums pass through the memory that the tiles had.
void finishMatrix(uint index, uint row, uint column) {
    uint mine = gl_SubgroupID * SHAPE_SIZE / 4;
    EACH_OF_16(i, COUNT_M * COUNT_N,
               if (i == index)
                   coopMatStore(sums[i], tiles, mine, SHAPE_N / PIECE_SUMS, gl_CooperativeMatrixLayoutRowMajor))
    subgroupBarrier();
    for (uint e = 4 * gl_SubgroupInvocationID; e < SHAPE_SIZE; e += 4 * gl_SubgroupSize)
        finishScaledFour(row + e / SHAPE_N, column + e % SHAPE_N, fourSums(tiles[mine + e / PIECE_SUMS], e));
    subgroupBarrier();
}

void main() {
    if (!findTile()) return;
    uint partM = gl_SubgroupID / (TILE_N / PART_N) * PART_M, partN = gl_SubgroupID % (TILE_N / PART_N) * PART_N;
    startTiles();
    UNROLL for (uint i = 0; i < COUNT_M * COUNT_N; i++) sums[i] = MatrixSums(0);
    [[dont_unroll]] for (uint k = tile.kFirst; k < tile.kEnd; k += TILE_K) {
        uint start = readyTiles(k);
        multiplyTiles(start + partM * PITCH, start + W_AT + partN * PITCH);
    }
    barrier();
    [[dont_unroll]] for (uint i = 0; i < COUNT_M * COUNT_N; i++)
        finishMatrix(i, partM + i / COUNT_N * SHAPE_M, partN + i % COUNT_N * SHAPE_N);
}
