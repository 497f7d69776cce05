#version 460
// The matvec path: a few rows of x in float32, with no pass before it. Lanes that share a row of w add up by
// subgroup operations; any subgroup of four or more lanes will do.
// The FACTORED variant has the fewest instructions on AMD, which multiplies float16 by float32 in one.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"
#include "weights/weights.glsl"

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

#include "matmul/matmul.glsl"
#ifdef TAKES_PROLOGUE
#include "matmul/matvec_prologue.glsl"
#endif
#include "matmul/extremes.glsl"
#ifndef SCALED
#define LEAST_LANES SUBGROUP_SIZE
#include "matmul/ranked_experts.glsl"
#endif

shared float partialSums[PARTIAL_SUMS * TILE_M * TILE_N];

uint quad, laneRow, endStep;
Share shares[ROWS];
float sums[TILE_M * ROWS];
Eight x[TILE_M];
uint wSizes[ROWS];

void fetchRow(uint step, uint j) {
#ifdef FACTORED
    // The same row, in a form whose address the compiler can see that all lanes share.
    Row row = RAGGED ? tileWeightRow(laneRow, j) : Row(tileWeightRow(0, j).band, laneRow, K);
    shares[j] = fetchShare(row, step, quad);
#else
    shares[j] = fetchShare(LANE_ROWS == 1 ? tileWeightRow(j) : tileWeightRow(laneRow, j), step, quad);
#endif
}

void fetchWeights(uint step) {
    EACH_OF_8(j, ROWS, fetchRow(step, j))
}

Eight pieceOfX(uint i, uint piece) { return K % STEP_WEIGHTS == 0 || piece * 8 < K ? givenPiece(i, piece) : Eight(0); }

void multiplyRow(uint j, Eight w) {
    if (WATCHES_W) wSizes[j] = largerSize(wSizes[j], w);
    EACH_OF_4(i, TILE_M,
              sums[i * ROWS + j] = addProducts(w[1], x[i][1], addProducts(w[0], x[i][0], sums[i * ROWS + j])))
}

#ifdef FACTORED
void multiplyPiece(uint step, uint piece) {
    UNROLL for (uint i = 0; i < TILE_M; i++) {
        uint first = pieceOfShare(step, quad, 0);
        Address chunk = givenRow(i, X_TYPE) + first * 8 * sizeOf(X_TYPE);
        x[i] = K % STEP_WEIGHTS == 0 || first * 8 < K ? loadEight(chunk, piece, X_TYPE) : Eight(0);
        UNROLL for (uint j = 0; j < ROWS; j++)
            sums[i * ROWS + j] = addFactored(pieceOf(shares[j], piece), piece, x[i], sums[i * ROWS + j]);
    }
}
#else
void multiplyPiece(uint step, uint piece) {
    EACH_OF_4(i, TILE_M, x[i] = pieceOfX(i, pieceOfShare(step, quad, piece)))
    EACH_OF_8(j, ROWS, multiplyRow(j, decodeShare(shares[j], piece, 1.0)))
}
#endif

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

// With ordinary weights, such sums have lost nothing to the size of x. That saves looking at x as it is read.
bool areSumsOrdinary() {
    bool ordinary = true;
    UNROLL for (uint i = 0; i < TILE_M * ROWS; i++) ordinary = ordinary && exponentOf(sums[i]) - (127 - 40) < 140;
    return ordinary;
}

// Of this invocation's own pieces.
void noteSizesOfX(uint firstStep) {
    [[dont_unroll]] for (uint i = 0; i < tile.rows; i++) {
        uint size = 0;
        for (uint step = firstStep; step < endStep; step += SLICES)
            for (uint piece = 0; piece < SHARE_PIECES; piece++)
                size = largerSize(size, pieceOfX(i, pieceOfShare(step, quad, piece)));
        noteSize(size);
    }
}

// The rare second run, which is kept small rather than fast.
void multiplyRescaled(uint step) {
    UNROLL for (uint i = 0; i < TILE_M * ROWS; i++) sums[i] = 0;
    [[dont_unroll]] for (uint at = step * SHARE_PIECES; at < endStep * SHARE_PIECES; at++) {
        uint piece = pieceOfShare(at / SHARE_PIECES, quad, at % SHARE_PIECES);
        UNROLL for (uint i = 0; i < TILE_M; i++) x[i] = amplified(pieceOfX(i, piece), xGain(i));
        UNROLL for (uint j = 0; j < ROWS; j++) {
            uint column = j * LANE_ROWS + laneRow;
            multiplyRow(j, decodePiece(fetchPiece(tileWeightRow(column), piece), piece % 4, wGain(column)));
        }
        if (at % SHARE_PIECES == SHARE_PIECES - 1) at += (SLICES - 1) * SHARE_PIECES;
    }
}

void shareSums() {
    UNROLL for (uint i = 0; i < TILE_M * ROWS; i++) shareSum(i, sums[i]);
    barrier();
}

void main() {
    if (!findTile()) return;
#ifndef SCALED
    if (RANKED > 0) placeRankedTile();
#endif
    quad = gl_LocalInvocationIndex % 4;
    laneRow = gl_LocalInvocationIndex / 4 % LANE_ROWS;
    endStep = ceilDiv(tile.kEnd, STEP_WEIGHTS);
    uint firstStep = tile.kFirst / STEP_WEIGHTS + gl_LocalInvocationIndex / 4 / LANE_ROWS;
    fetchWeights(min(firstStep, endStep - 1));
    UNROLL for (uint i = 0; i < TILE_M * ROWS; i++) sums[i] = 0;
    UNROLL for (uint j = 0; j < ROWS; j++) wSizes[j] = 0;
    startWatching();
    loadTable();
#ifdef TAKES_PROLOGUE
    if (PROLOGUE == RMS_NORM) findNorms();
#endif
    if (MAY_RESCALE) barrier();
    noteStoredSizes(false);

    [[dont_unroll]] for (uint step = firstStep; step < endStep; step += SLICES) {
        EACH_OF_4(piece, SHARE_PIECES, multiplyPiece(step, piece))
        if (step + SLICES < endStep) fetchWeights(step + SLICES);
    }

    UNROLL for (uint j = 0; j < ROWS; j++) noteSize(wSizes[j]);
    if (WIDE_X && !areSumsOrdinary()) noteSizesOfX(firstStep);
#ifdef FACTORED
    // An infinity in x meets a level and the offset apart, which may give NaN where its weight does not.
    UNROLL for (uint i = 0; i < TILE_M * ROWS; i++)
        if (isNaN(sums[i])) metExtreme = true;
#endif
    shareSums();
    if (mustRescale()) {
        startRescaling(false);
        multiplyRescaled(firstStep);
        shareSums();
    }
    uint partials = LANE_ROWS == 1 ? gl_NumSubgroups : PARTIAL_SUMS;
    [[dont_unroll]] for (uint at = gl_LocalInvocationIndex; at < tile.rows * TILE_N; at += THREADS) {
        uint i = at / TILE_N, j = at % TILE_N;
        float total = 0;
        for (uint part = 0; part < partials; part++) total += partialSums[part * TILE_M * TILE_N + at];
        if (tile.column + j < p.n) finishTileOne(i, j, finalSum(i, j, total, sumShift(i, j)));
    }
}
