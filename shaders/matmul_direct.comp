#version 460
// The coopmat path where the lanes' layout is known (lib/fragments.glsl). Each lane decodes its own share of the
// weights straight into matrix registers, so the k loop has no shared-memory round trip and no barrier.
// The weights are operand A and the activations B. A lane's values need not be the columns that the matrix
// thinks they are: any order of k gives the same sums if the activations use it too.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"
#include "lib/prologue.glsl"

layout(constant_id = 1) const uint FRAGMENTS_N = 2;  // 16 rows of w each, for one subgroup; up to 2
layout(constant_id = 2) const uint FRAGMENTS_M = 1;  // 8 rows of x each; up to 8
layout(constant_id = 3) const uint SUBGROUPS_N = 1;
layout(constant_id = 4) const uint SUBGROUPS_M = 1;  // the remaining subgroups take turns along k
layout(constant_id = 6) const uint X_AHEAD = 1;      // pieces of x fetched ahead; 0 leaves it to the compiler
// For a few rows, narrowing x here into shared memory is cheaper than a pass of narrow_rows.comp.
layout(constant_id = 7) const uint OWN_ROWS = 0;
layout(constant_id = 8) const uint OWN_STEPS = 0;
layout(constant_id = 9) const uint X_TYPE = F32;
// Such rows can also take a prologue, as in vkgemm/_plan/matmul/prologue.py. A gate has x's type and strides.
const uint NO_PROLOGUE = 0, RMS_NORM = 1, SWIGLU = 2;
layout(constant_id = 14) const uint PROLOGUE = NO_PROLOGUE;
layout(constant_id = 15) const uint EXTRA_TYPE = F32;
layout(constant_id = 16) const uint EPS_BITS = 0;

#define TALL_PARTS (FRAGMENTS_M == 8)
#include "lib/weights.glsl"

const uint PART_N = 16 * FRAGMENTS_N, PART_M = 8 * FRAGMENTS_M, BANDS = 2 * FRAGMENTS_N;
const uint TILE_N = PART_N * SUBGROUPS_N, TILE_M = PART_M * SUBGROUPS_M;
const uint PARTS = SUBGROUPS_N * SUBGROUPS_M, SLICES = THREADS / 32 / PARTS;
const uint STEP_LOADS = SHARE_PIECES * FRAGMENTS_M, X_RING = X_AHEAD > 0 ? X_AHEAD : 1;
const uint PEAK_ROWS = OWN_ROWS > 0 ? OWN_ROWS : 1, SUM_ROWS = OWN_ROWS > 0 ? OWN_ROWS : 8;
const uint SUM_PITCH = PART_N / 4 + 1;  // one spare vector keeps the rows in different banks

#include "lib/matmul.glsl"
#include "lib/scaled_tile.glsl"
#include "lib/fragments.glsl"
#include "lib/row_peaks.glsl"

const uint OWN_SLOTS = OWN_STEPS * SHARE_PIECES * 4, OWN_LOADS = (OWN_SLOTS + ROW_THREADS - 1) / ROW_THREADS;

shared uvec4 ownX[OWN_SLOTS * OWN_ROWS + 1];
shared vec3 subgroupSquares[THREADS / 32];
shared vec4 partSums[THREADS / 32 * SUM_ROWS * SUM_PITCH];

uint quad, laneRow, partN, partM, slice, firstStep, endStep;
FragmentSums sums[FRAGMENTS_N * FRAGMENTS_M];
Share shares[BANDS];
uvec4 xPieces[X_RING];
DensePiece ownPieces[OWN_LOADS + 1], extraPieces[OWN_LOADS + 1];
float ownScales[OWN_LOADS + 1], gains[BANDS];
FragmentA front[FRAGMENTS_N], back[FRAGMENTS_N];  // the two halves of a piece

void fetchOwnRows() {
    Address row = givenRow(peakRow(), X_TYPE), extra = p.xExtra + (PROLOGUE == SWIGLU ? row - p.x : 0);
    UNROLL for (uint load = 0; load < OWN_LOADS; load++) {
        uint slot = load * ROW_THREADS + peakLane();
        uint piece = pieceOfShare(firstStep + slot / 4 / SHARE_PIECES, slot % 4, slot / 4 % SHARE_PIECES);
        ownPieces[load] = fetchOrZero(row, piece, ceilDiv(tile.kEnd, 8), X_TYPE);
        extraPieces[load] = fetchOrZero(extra, piece, PROLOGUE == NO_PROLOGUE ? 0 : ceilDiv(tile.kEnd, 8), EXTRA_TYPE);
        ownScales[load] = givenScale(peakRow(), piece * 8);
    }
}

// Those of a norm still lack its factors.
Eight ownValues(uint load) {
    Eight values = widenEight(ownPieces[load], X_TYPE), extra = widenEight(extraPieces[load], EXTRA_TYPE);
    if (PROLOGUE == RMS_NORM) return matrixCompMult(values, extra);
    return PROLOGUE == SWIGLU ? gated(extra, values) : values * ownScales[load];
}

void shareSquares() {
    vec3 sums = vec3(0);
    UNROLL for (uint load = 0; load < OWN_LOADS; load++) sums += squareSums(widenEight(ownPieces[load], X_TYPE));
    sums = subgroupAdd(sums);
    if (subgroupElect()) subgroupSquares[gl_SubgroupID] = sums;
}

// Needs a barrier after shareSquares.
vec2 ownNormFactors() {
    vec3 sums = vec3(0);
    UNROLL for (uint i = 0; i < ROW_THREADS / 32; i++) sums += subgroupSquares[peakRow() * (ROW_THREADS / 32) + i];
    return normFactors(sums / float(K), uintBitsToFloat(EPS_BITS));
}

void narrowOwnRows() {
    float peak = 0;
    UNROLL for (uint load = 0; load < OWN_LOADS; load++) peak = max(peak, peakOf(ownValues(load)));
    if (PROLOGUE == RMS_NORM) shareSquares();
    uint exponent = rowExponent(peak);
    float gain = gainOf(exponent);
    int shift = shiftOf(exponent);
    if (PROLOGUE == RMS_NORM) {
        // Their powers of two join the shift, and what is left is under 1, so that the peak stays in range.
        vec2 factors = ownNormFactors();
        int power = int(exponentOf(factors.y)) - 126;
        gain *= factors.y * powerOfTwo(-power);
        shift += power + int(exponentOf(factors.x)) - 127;
    }
    if (peakLane() == 0) xShifts[peakRow()] = shift;
    UNROLL for (uint load = 0; load < OWN_LOADS; load++) {
        uint slot = load * ROW_THREADS + peakLane();
        uvec4 words = packEight(ownValues(load) * gain);
        if (slot < OWN_SLOTS) ownX[(slot / 4 * OWN_ROWS + peakRow()) * 4 + slot % 4] = words;
    }
    barrier();
}

// Fetches run ahead of the sums; past the end they repeat the last step. A branch instead would cost a tenth, by
// keeping the compiler from starting the loads early.
void fetchWeights(uint step) {
    step = min(step, endStep - 1);
    EACH_OF_4(band, BANDS, shares[band] = fetchShare(tileWeightRow(partN + laneRow, band), step, quad))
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

void decodeFragments(uint piece, uint j) {
    uvec4 upper = decodeShare(shares[2 * j], piece, gains[2 * j]);
    uvec4 lower = decodeShare(shares[2 * j + 1], piece, gains[2 * j + 1]);
    front[j] = fragmentA(upper.xy, lower.xy);
    back[j] = fragmentA(upper.zw, lower.zw);
}

void multiplyFragments(uint step, uint piece, uint i) {
    uint load = piece * FRAGMENTS_M + i, next = load + X_AHEAD, first = i * FRAGMENTS_N;
    uvec4 x = X_AHEAD > 0 ? xPieces[load % X_RING] : fetchX(step, load);
    FragmentB xFront = fragmentB(x.xy), xBack = fragmentB(x.zw);
    EACH_OF_2(j, FRAGMENTS_N, sums[first + j] = multiplyAdd(front[j], xFront, sums[first + j]))
    EACH_OF_2(j, FRAGMENTS_N, sums[first + j] = multiplyAdd(back[j], xBack, sums[first + j]))
    if (X_AHEAD > 0) xPieces[load % X_RING] = fetchX(step + next / STEP_LOADS * SLICES, next % STEP_LOADS);
}

void multiplyPiece(uint step, uint piece) {
    EACH_OF_2(j, FRAGMENTS_N, decodeFragments(piece, j))
    if (piece == SHARE_PIECES - 1) fetchWeights(step + SLICES);
    EACH_OF_8(i, FRAGMENTS_M, multiplyFragments(step, piece, i))
}

void clearSums(uint i) { EACH_OF_2(j, FRAGMENTS_N, sums[i * FRAGMENTS_N + j] = fragmentSums(vec4(0))) }

void syncSlices() {
    if (SLICES > 1) barrier();
    else subgroupBarrier();
}

void shareSums(vec4 values, uint j) {
    UNROLL for (uint e = 0; e < 4; e++) {
        uint row = 2 * quad + e % 2, column = 16 * j + 8 * (e / 2) + laneRow;
        if (row < SUM_ROWS) partSums[(gl_SubgroupID * SUM_ROWS + row) * SUM_PITCH + column / 4][column % 4] = values[e];
    }
}

void shareFragments(uint i) { EACH_OF_2(j, FRAGMENTS_N, shareSums(sumsOf(sums[i * FRAGMENTS_N + j]), j)) }

// Adds up the slices through shared memory, which also turns the sums into rows of y.
void finishFragments(uint i) {
    EACH_OF_8(fragment, FRAGMENTS_M, if (i == fragment) shareFragments(fragment))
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

    // Every first load is under way before anything waits for one.
    uint step = firstStep + slice;
    if (OWN_ROWS > 0) fetchOwnRows();
    uint exponents[BANDS];
    UNROLL for (uint band = 0; band < BANDS; band++) exponents[band] = weightExponent(partN + laneRow + 8 * band);
    fetchWeights(step);
    loadTable();
    if (OWN_ROWS > 0) narrowOwnRows();
    EACH_OF_8(load, X_AHEAD, xPieces[load] = fetchX(step, load))
    if (OWN_ROWS == 0) loadActivationShifts();
    UNROLL for (uint band = 0; band < BANDS; band++) {
        gains[band] = gainOf(exponents[band]);
        if (quad == 0 && partM == 0 && slice == 0) wShifts[partN + laneRow + 8 * band] = shiftOf(exponents[band]);
    }
    EACH_OF_8(i, FRAGMENTS_M, clearSums(i))

    [[dont_unroll]] for (; step < endStep; step += SLICES) {
        EACH_OF_4(piece, SHARE_PIECES, multiplyPiece(step, piece))
    }

    if (SLICES == 1) barrier();  // the shifts were written by other subgroups
    [[dont_unroll]] for (uint i = 0; i < FRAGMENTS_M; i++) finishFragments(i);
}
