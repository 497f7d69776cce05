#version 460
// The coopmat path where the lanes' layout is known (lib/fragments.glsl). Each lane decodes its own share of the
// weights straight into matrix registers, so the k loop has no shared-memory round trip and no barrier.
// The weights are operand A and the activations B. A lane's values need not be the columns that the matrix
// thinks they are: any order of k gives the same sums if the activations use it too.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"
#include "lib/weights.glsl"

layout(constant_id = 1) const uint FRAGMENTS_N = 2;  // 16 rows of w each, for one subgroup
layout(constant_id = 2) const uint FRAGMENTS_M = 1;  // 8 rows of x each
layout(constant_id = 3) const uint SUBGROUPS_N = 1;
layout(constant_id = 4) const uint SUBGROUPS_M = 1;  // the remaining subgroups take turns along k
layout(constant_id = 5) const uint W_AHEAD = 1;      // steps of weights held in registers
layout(constant_id = 6) const uint X_AHEAD = 1;      // pieces of activations held in registers
// For a few rows, narrowing x here into shared memory is cheaper than a pass of narrow_rows.comp.
layout(constant_id = 7) const uint OWN_ROWS = 0;
layout(constant_id = 8) const uint OWN_STEPS = 0;
layout(constant_id = 9) const uint X_TYPE = F32;

const uint PART_N = 16 * FRAGMENTS_N, PART_M = 8 * FRAGMENTS_M, BANDS = 2 * FRAGMENTS_N;
const uint TILE_N = PART_N * SUBGROUPS_N, TILE_M = PART_M * SUBGROUPS_M;
const uint PARTS = SUBGROUPS_N * SUBGROUPS_M, SLICES = THREADS / 32 / PARTS;
const uint STEP_LOADS = SHARE_PIECES * FRAGMENTS_M;
const uint PEAK_ROWS = OWN_ROWS > 0 ? OWN_ROWS : 1, SUM_ROWS = OWN_ROWS > 0 ? OWN_ROWS : 8;
const uint SUM_PITCH = PART_N / 4 + 1;  // one spare vector keeps the rows in different banks

#include "lib/matmul.glsl"
#include "lib/scaled_tile.glsl"
#include "lib/fragments.glsl"
#include "lib/row_peaks.glsl"

shared uvec4 ownX[OWN_STEPS * SHARE_PIECES * 4 * OWN_ROWS + 1];
shared vec4 partSums[THREADS / 32 * SUM_ROWS * SUM_PITCH];

uint quad, laneRow, partN, partM, slice, firstStep, endStep;
FragmentSums sums[FRAGMENTS_N * FRAGMENTS_M];
Share shares[W_AHEAD * BANDS];
uvec4 xPieces[X_AHEAD];
float gains[BANDS];

void narrowOwnRows() {
    Address row = rowAddress(p.x, tile.xRow + min(peakRow(), tile.rows - 1), p.xStride, X_TYPE);
    uint end = ceilDiv(tile.kEnd, 8), exponent = rowExponent(row, tile.kFirst / 8, end, X_TYPE);
    if (peakLane() == 0) xShifts[peakRow()] = shiftOf(exponent);
    UNROLL for (uint first = 0; first < OWN_STEPS * SHARE_PIECES * 4; first += ROW_THREADS) {
        uint slot = first + peakLane();
        uint piece = pieceOfShare(firstStep + slot / 4 / SHARE_PIECES, slot % 4, slot / 4 % SHARE_PIECES);
        uvec4 words = narrowedPiece(row, piece, end, X_TYPE, gainOf(exponent));
        if (slot < OWN_STEPS * SHARE_PIECES * 4) ownX[(slot / 4 * OWN_ROWS + peakRow()) * 4 + slot % 4] = words;
    }
    barrier();
}

// Fetches run ahead of the sums; past the end they repeat the last step, which keeps the loop free of branches.
void fetchWeights(uint held, uint step) {
    UNROLL for (uint band = 0; band < BANDS; band++)
        shares[held * BANDS + band] = fetchShare(tileWeightRow(partN + laneRow, band), min(step, endStep - 1), quad);
}

uvec4 fetchX(uint step, uint load) {
    uint piece = load / FRAGMENTS_M, fragment = load % FRAGMENTS_M;
    uint lane = min(laneRow, tile.rows - 1) * 4 + quad;
    step = min(step, endStep - 1);
    if (OWN_ROWS > 0) return ownX[((step - firstStep) * SHARE_PIECES + piece) * OWN_ROWS * 4 + lane];
    uint paddedK = FIXED_K != 0 ? ceilDiv(FIXED_K, 128) * 128 : p.xStride;
    Address stepStart = rowAddress(p.x, tile.xRow + partM, paddedK, F16) + (step * SHARE_PIECES * 32 + lane) * 16;
    return Words4(stepStart + (fragment * paddedK + piece * 32) * 16).at[0];
}

void multiplyStep(uint held, uint step) {
    UNROLL for (uint piece = 0; piece < SHARE_PIECES; piece++) {
        FragmentA front[FRAGMENTS_N], back[FRAGMENTS_N];
        UNROLL for (uint j = 0; j < FRAGMENTS_N; j++) {
            uvec4 upper = decodeShare(shares[held * BANDS + 2 * j], piece, gains[2 * j]);
            uvec4 lower = decodeShare(shares[held * BANDS + 2 * j + 1], piece, gains[2 * j + 1]);
            front[j] = fragmentA(upper.xy, lower.xy);
            back[j] = fragmentA(upper.zw, lower.zw);
        }
        if (piece == SHARE_PIECES - 1) fetchWeights(held, step + W_AHEAD * SLICES);
        UNROLL for (uint i = 0; i < FRAGMENTS_M; i++) {
            uint load = piece * FRAGMENTS_M + i, next = load + X_AHEAD, first = i * FRAGMENTS_N;
            uvec4 x = xPieces[load % X_AHEAD];
            UNROLL for (uint j = 0; j < FRAGMENTS_N; j++)
                sums[first + j] = multiplyAdd(front[j], fragmentB(x.xy), sums[first + j]);
            UNROLL for (uint j = 0; j < FRAGMENTS_N; j++)
                sums[first + j] = multiplyAdd(back[j], fragmentB(x.zw), sums[first + j]);
            xPieces[load % X_AHEAD] = fetchX(step + next / STEP_LOADS * SLICES, next % STEP_LOADS);
        }
    }
}

void syncSlices() {
    if (SLICES > 1) barrier();
    else subgroupBarrier();
}

// Adds up the slices through shared memory, which also turns the sums into rows of y.
void finishFragments(uint i) {
    UNROLL for (uint j = 0; j < FRAGMENTS_N; j++) {
        vec4 values = sumsOf(sums[i * FRAGMENTS_N + j]);
        UNROLL for (uint e = 0; e < 4; e++) {
            uint row = 2 * quad + e % 2, column = 16 * j + 8 * (e / 2) + laneRow;
            if (row < SUM_ROWS) partSums[(gl_SubgroupID * SUM_ROWS + row) * SUM_PITCH + column / 4][column % 4] = values[e];
        }
    }
    syncSlices();
    for (uint four = slice * 32 + gl_SubgroupInvocationID; four < SUM_ROWS * PART_N / 4; four += SLICES * 32) {
        uint row = four / (PART_N / 4), column = four % (PART_N / 4);
        vec4 total = vec4(0);
        UNROLL for (uint s = 0; s < SLICES; s++)
            total += partSums[((s * PARTS + gl_SubgroupID % PARTS) * SUM_ROWS + row) * SUM_PITCH + column];
        finishScaledFour(partM + 8 * i + row, partN + 4 * column, total);
    }
    if (i + 1 < FRAGMENTS_M) syncSlices();
}

void main() {
    if (!findTile()) return;
    quad = gl_SubgroupInvocationID % 4;
    laneRow = gl_SubgroupInvocationID / 4;
    partN = gl_SubgroupID % SUBGROUPS_N * PART_N;
    partM = gl_SubgroupID / SUBGROUPS_N % SUBGROUPS_M * PART_M;
    slice = SLICES > 1 ? gl_SubgroupID / PARTS : 0;
    firstStep = tile.kFirst / STEP_WEIGHTS;
    endStep = ceilDiv(tile.kEnd, STEP_WEIGHTS);

    // The weights come from furthest away, so they are asked for first.
    uint step = firstStep + slice;
    UNROLL for (uint held = 0; held < W_AHEAD; held++) fetchWeights(held, step + held * SLICES);
    uint exponents[BANDS];
    UNROLL for (uint band = 0; band < BANDS; band++) exponents[band] = weightExponent(partN + laneRow + 8 * band);
    loadTable();
    if (OWN_ROWS > 0) narrowOwnRows();
    UNROLL for (uint load = 0; load < X_AHEAD; load++) xPieces[load] = fetchX(step, load);
    if (OWN_ROWS == 0) loadActivationShifts();
    UNROLL for (uint band = 0; band < BANDS; band++) {
        gains[band] = gainOf(exponents[band]);
        if (quad == 0 && partM == 0 && slice == 0) wShifts[partN + laneRow + 8 * band] = shiftOf(exponents[band]);
    }
    UNROLL for (uint i = 0; i < FRAGMENTS_N * FRAGMENTS_M; i++) sums[i] = fragmentSums(vec4(0));

    [[dont_unroll]] for (; step < endStep; step += W_AHEAD * SLICES) {
        UNROLL for (uint held = 0; held < W_AHEAD; held++)
            if (held == 0 || step + held * SLICES < endStep) multiplyStep(held, step + held * SLICES);
    }

    if (SLICES == 1) barrier();  // the shifts were written by other subgroups
    UNROLL for (uint i = 0; i < FRAGMENTS_M; i++) finishFragments(i);
}
