#version 460
// The matvec path: a few rows of x in float32, with no pass before it. Lanes that share a row of w add up by
// subgroup operations; any subgroup of four or more lanes will do.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/weights.glsl"

layout(constant_id = 1) const uint TILE_M = 1;
layout(constant_id = 2) const uint TILE_N = 16;
layout(constant_id = 3) const uint X_TYPE = F32;
layout(constant_id = 5) const uint SUBGROUP_SIZE = 4;  // at least

// Neighbouring quads follow the weights through memory: along a dense row, but down a quantized band.
#ifdef DENSE
const uint LANE_ROWS = 1, PARTIAL_SUMS = THREADS / SUBGROUP_SIZE;
#else
const uint LANE_ROWS = 8, PARTIAL_SUMS = THREADS / 32;
#endif
const uint ROWS = TILE_N / LANE_ROWS, SLICES = THREADS / 4 / LANE_ROWS;

#include "lib/matmul.glsl"

shared float partialSums[PARTIAL_SUMS * TILE_M * TILE_N];

uint quad, laneRow, endStep;
Share shares[ROWS];
float sums[TILE_M * ROWS];
Eight x[TILE_M];

void fetchRow(uint step, uint j) {
    shares[j] = fetchShare(LANE_ROWS == 1 ? tileWeightRow(j) : tileWeightRow(laneRow, j), step, quad);
}

void fetchWeights(uint step) {
    EACH_OF_8(j, ROWS, fetchRow(step, j))
}

void loadX(uint i, uint piece) {
    Address row = givenRow(i, X_TYPE);
    x[i] = K % STEP_WEIGHTS == 0 || piece * 8 < K ? loadEight(row, piece, X_TYPE) * givenScale(i, piece * 8) : Eight(0);
}

void multiplyRow(uint j, Eight w) {
    EACH_OF_4(i, TILE_M,
              sums[i * ROWS + j] = addProducts(w[1], x[i][1], addProducts(w[0], x[i][0], sums[i * ROWS + j])))
}

void multiplyPiece(uint step, uint piece) {
    EACH_OF_4(i, TILE_M, loadX(i, pieceOfShare(step, quad, piece)))
    EACH_OF_8(j, ROWS, multiplyRow(j, decodeShare(shares[j], piece, 1.0)))
}

void shareSum(uint at, float sum) {
#ifdef DENSE
    sum = subgroupAdd(sum);
    if (subgroupElect()) partialSums[gl_SubgroupID * TILE_M * TILE_N + at] = sum;
#else
    sum += subgroupShuffleXor(sum, 1);
    sum += subgroupShuffleXor(sum, 2);
    if (quad == 0) partialSums[gl_LocalInvocationIndex / 32 * TILE_M * TILE_N + at * 8 + laneRow] = sum;
#endif
}

void main() {
    if (!findTile()) return;
    quad = gl_LocalInvocationIndex % 4;
    laneRow = gl_LocalInvocationIndex / 4 % LANE_ROWS;
    endStep = ceilDiv(tile.kEnd, STEP_WEIGHTS);
    uint step = tile.kFirst / STEP_WEIGHTS + gl_LocalInvocationIndex / 4 / LANE_ROWS;
    fetchWeights(min(step, endStep - 1));
    UNROLL for (uint i = 0; i < TILE_M * ROWS; i++) sums[i] = 0;
    loadTable();

    [[dont_unroll]] for (; step < endStep; step += SLICES) {
        EACH_OF_4(piece, SHARE_PIECES, multiplyPiece(step, piece))
        if (step + SLICES < endStep) fetchWeights(step + SLICES);
    }

    UNROLL for (uint i = 0; i < TILE_M * ROWS; i++) shareSum(i, sums[i]);
    barrier();
    uint partials = LANE_ROWS == 1 ? gl_NumSubgroups : PARTIAL_SUMS;
    [[dont_unroll]] for (uint at = gl_LocalInvocationIndex; at < tile.rows * TILE_N; at += THREADS) {
        float total = 0;
        for (uint i = 0; i < partials; i++) total += partialSums[i * TILE_M * TILE_N + at];
        if (tile.column + at % TILE_N < p.n) finishTileOne(at / TILE_N, at % TILE_N, total);
    }
}
