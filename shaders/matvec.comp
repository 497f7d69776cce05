#version 460
// The matvec path: a few rows of x in float32, with no pass before it. Four lanes share a row of w and add up by
// shuffles, so any subgroup of four or more lanes will do. Each 32 invocations are one slice of k.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/weights.glsl"

layout(constant_id = 1) const uint TILE_M = 1;
layout(constant_id = 2) const uint BANDS = 2;  // 8 rows of w each
layout(constant_id = 3) const uint X_TYPE = F32;
layout(constant_id = 4) const uint W_AHEAD = 1;  // steps of weights held in registers

const uint TILE_N = 8 * BANDS, SLICES = THREADS / 32;

#include "lib/matmul.glsl"

shared float sliceSums[SLICES * TILE_M * TILE_N];

uint quad, laneRow, endStep;
Share shares[W_AHEAD * BANDS];
float sums[TILE_M * BANDS];

void fetchWeights(uint held, uint step) {
    UNROLL for (uint band = 0; band < BANDS; band++)
        shares[held * BANDS + band] = fetchShare(tileWeightRow(laneRow, band), min(step, endStep - 1), quad);
}

void multiplyStep(uint held, uint step) {
    UNROLL for (uint i = 0; i < SHARE_PIECES; i++) {
        uint piece = pieceOfShare(step, quad, i);
        Eight x[TILE_M];
        UNROLL for (uint row = 0; row < TILE_M; row++) {
            Address start = rowAddress(p.x, tile.xRow + min(row, tile.rows - 1), p.xStride, X_TYPE);
            x[row] = K % STEP_WEIGHTS == 0 || piece * 8 < K ? loadEight(start, piece, X_TYPE) : Eight(0);
        }
        UNROLL for (uint band = 0; band < BANDS; band++) {
            Eight w = decodeShare(shares[held * BANDS + band], i, 1.0);
            UNROLL for (uint e = 0; e < 8 * TILE_M; e++) {
                uint row = e / 8, at = row * BANDS + band;
                sums[at] = fma(w[e / 4 % 2][e % 4], x[row][e / 4 % 2][e % 4], sums[at]);
            }
        }
    }
    fetchWeights(held, step + W_AHEAD * SLICES);
}

void main() {
    if (!findTile()) return;
    quad = gl_LocalInvocationIndex % 4;
    laneRow = gl_LocalInvocationIndex / 4 % 8;
    endStep = ceilDiv(tile.kEnd, STEP_WEIGHTS);
    uint slice = gl_LocalInvocationIndex / 32, step = tile.kFirst / STEP_WEIGHTS + slice;
    UNROLL for (uint held = 0; held < W_AHEAD; held++) fetchWeights(held, step + held * SLICES);
    UNROLL for (uint i = 0; i < TILE_M * BANDS; i++) sums[i] = 0;
    loadTable();

    [[dont_unroll]] for (; step < endStep; step += W_AHEAD * SLICES) {
        UNROLL for (uint held = 0; held < W_AHEAD; held++)
            if (held == 0 || step + held * SLICES < endStep) multiplyStep(held, step + held * SLICES);
    }

    UNROLL for (uint i = 0; i < TILE_M * BANDS; i++) {
        float sum = sums[i] + subgroupShuffleXor(sums[i], 1);
        sum += subgroupShuffleXor(sum, 2);
        if (quad == 0) sliceSums[slice * TILE_M * TILE_N + i * 8 + laneRow] = sum;
    }
    barrier();
    for (uint at = gl_LocalInvocationIndex; at < tile.rows * TILE_N; at += THREADS) {
        float total = 0;
        UNROLL for (uint s = 0; s < SLICES; s++) total += sliceSums[s * TILE_M * TILE_N + at];
        if (tile.column + at % TILE_N < p.n) finishOne(tile.yRow + at / TILE_N, tile.column + at % TILE_N, total);
    }
}
