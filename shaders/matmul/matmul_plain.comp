#version 460
// The plain path: float32 tiles in shared memory, and a block of sums in each invocation's registers.
// It needs no matrices, subgroup operations or float16 arithmetic.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"
#include "weights/weights.glsl"

layout(constant_id = 1) const uint TILE_M = 64;
layout(constant_id = 2) const uint TILE_N = 64;
layout(constant_id = 3) const uint TILE_K = 16;
layout(constant_id = 4) const uint PART_M = 4;  // one invocation's part of the tile, in multiples of four
layout(constant_id = 5) const uint PART_N = 4;
layout(constant_id = 6) const uint BUFFERS = 1;  // two save a barrier
layout(constant_id = 7) const uint X_TYPE = F32;
layout(constant_id = 8) const bool W_TRANSPOSED = false;  // w is stored [k, n]
// Without it, no registers hold the next tiles, and other workgroups fill the wait for them.
layout(constant_id = 9) const bool FETCHES_AHEAD = true;

#include "matmul/matmul.glsl"
#include "matmul/extremes.glsl"

const uint X_PIECES = TILE_M * TILE_K / 8, X_LOADS = (X_PIECES + THREADS - 1) / THREADS;
const uint W_PIECES = TILE_N * TILE_K / 8, W_LOADS = (W_PIECES + THREADS - 1) / THREADS;
const uint THREADS_M = TILE_M / PART_M, THREADS_N = TILE_N / PART_N;

// Both are k-major, so that one load gives four rows.
shared vec4 xTile[BUFFERS * TILE_K * TILE_M / 4], wTile[BUFFERS * TILE_K * TILE_N / 4];

DensePiece nextX[X_LOADS];
Piece nextW[W_LOADS];
uint xSizes[X_LOADS], wSizes[W_LOADS];
uint myM, myN;
vec4 sums[PART_M * PART_N / 4];

uint loadIndex(uint load, uint count) {
    uint index = gl_LocalInvocationIndex + load * THREADS;
    return count % THREADS == 0 ? index : min(index, count - 1);
}

bool loadExists(uint load, uint count) {
    return count % THREADS == 0 || gl_LocalInvocationIndex + load * THREADS < count;
}

void fetchTiles(uint k) {
    UNROLL for (uint load = 0; load < X_LOADS; load++) {
        uint index = loadIndex(load, X_PIECES), piece = k / 8 + index / TILE_M;
        nextX[load] = K % TILE_K == 0 || piece * 8 < K ? FETCH_GIVEN(index % TILE_M, piece, X_TYPE) : ZERO_PIECE;
    }
    UNROLL for (uint load = 0; load < W_LOADS; load++) {
        uint index = loadIndex(load, W_PIECES);
        if (W_TRANSPOSED) {
            uint row = tile.wRow - tile.column + min(k + index / (TILE_N / 8), K - 1);
            nextW[load] = fetchPiece(weightRow(p.w, row, W_STRIDE, p.n), tile.column / 8 + index % (TILE_N / 8));
        } else {
            nextW[load] = fetchPiece(tileWeightRow(index % TILE_N), k / 8 + index / TILE_N);
        }
    }
}

void stageTiles(uint firstLine, uint k) {
    UNROLL for (uint load = 0; load < X_LOADS; load++) {
        if (!loadExists(load, X_PIECES)) continue;
        uint index = loadIndex(load, X_PIECES), row = index % TILE_M, line = firstLine + index / TILE_M * 8;
        Eight values = widenEight(nextX[load], X_TYPE) * givenScale(row, k + index / TILE_M * 8);
        if (WIDE_X) xSizes[load] = largerSize(xSizes[load], values);
        [[dont_flatten]] if (rescaled) values = amplified(values, xGain(row));
        UNROLL for (uint i = 0; i < 8; i++) xTile[(line + i) * (TILE_M / 4) + row / 4][row % 4] = values[i / 4][i % 4];
    }
    UNROLL for (uint load = 0; load < W_LOADS; load++) {
        if (!loadExists(load, W_PIECES)) continue;
        uint index = loadIndex(load, W_PIECES), row = index % TILE_N, line = firstLine + index / TILE_N * 8;
        Eight values = decodePiece(nextW[load], (W_TRANSPOSED ? index : k / 8 + index / TILE_N) % 4, wGain(row));
        if (WATCHES_W) wSizes[load] = largerSize(wSizes[load], values);
        if (W_TRANSPOSED) {
            UNROLL for (uint i = 0; i < 2; i++) wTile[firstLine * (TILE_N / 4) + 2 * index + i] = values[i];
        } else {
            UNROLL for (uint i = 0; i < 8; i++)
                wTile[(line + i) * (TILE_N / 4) + row / 4][row % 4] = values[i / 4][i % 4];
        }
    }
}

void multiplyTiles() {
    UNROLL for (uint i = 0; i < PART_M * PART_N / 4; i++) sums[i] = vec4(0);
    if (FETCHES_AHEAD) fetchTiles(tile.kFirst);
    uint firstLine = 0;
    [[dont_unroll]] for (uint k = tile.kFirst; k < tile.kEnd; k += TILE_K) {
        if (!FETCHES_AHEAD) fetchTiles(k);
        stageTiles(firstLine, k);
        barrier();
        if (FETCHES_AHEAD) fetchTiles(k + TILE_K < tile.kEnd ? k + TILE_K : k);
        UNROLL for (uint line = 0; line < TILE_K; line++) {
            vec4 w[PART_N / 4];
            UNROLL for (uint j = 0; j < PART_N / 4; j++)
                w[j] = wTile[(firstLine + line) * (TILE_N / 4) + j * THREADS_N + myN];
            UNROLL for (uint i = 0; i < PART_M / 4; i++) {
                vec4 x = xTile[(firstLine + line) * (TILE_M / 4) + i * THREADS_M + myM];
                UNROLL for (uint e = 0; e < PART_N; e++)
                    sums[i * PART_N + e] = fma(vec4(x[e / (PART_N / 4)]), w[e % (PART_N / 4)], sums[i * PART_N + e]);
            }
        }
        if (BUFFERS == 1) barrier();
        else firstLine ^= TILE_K;
    }
}

void finishPart() {
    UNROLL for (uint i = 0; i < PART_M; i++) {
        uint row = (i / 4 * THREADS_M + myM) * 4 + i % 4;
        UNROLL for (uint four = 0; four < PART_N / 4; four++) {
            uint j = (four * THREADS_N + myN) * 4;
            ivec4 shifts = ivec4(sumShift(row, j), sumShift(row, j + 1), sumShift(row, j + 2), sumShift(row, j + 3));
            if (row < tile.rows) finishTileFour(row, j, sums[i * (PART_N / 4) + four], shifts);
        }
    }
}

void main() {
    if (!findTile()) return;
    findPatches();
    // An invocation's groups of four are spread over the tile, so that neighbours read neighbouring banks.
    myM = placeInGrid(THREADS_N).x;
    myN = placeInGrid(THREADS_N).y;
    UNROLL for (uint load = 0; load < X_LOADS; load++) xSizes[load] = 0;
    UNROLL for (uint load = 0; load < W_LOADS; load++) wSizes[load] = 0;
    startWatching();
    loadTable();
    [[dont_unroll]] while (true) {
        multiplyTiles();
        if (!MAY_RESCALE || rescaled) break;
        UNROLL for (uint load = 0; load < X_LOADS; load++) noteSize(xSizes[load]);
        UNROLL for (uint load = 0; load < W_LOADS; load++) noteSize(wSizes[load]);
        noteStoredSizes(W_TRANSPOSED);
        barrier();
        if (!mustRescale()) break;
        startRescaling(W_TRANSPOSED);
    }
    finishPart();
}
