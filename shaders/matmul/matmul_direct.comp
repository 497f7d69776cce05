#version 460
// The coopmat path where the lane order is known (lanes/lanes.glsl). Each lane decodes its own share of the weights
// straight into matrix registers, so the k loop has no shared-memory round trip and no barrier.
// The weights are the operand `own`. A lane's values need not be the columns that the matrix thinks they are: any
// order of k gives the same sums if the activations use it too.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"
#include "lib/prologue.glsl"
#include "lanes/lanes.glsl"

layout(constant_id = 1) const uint FRAGMENTS_N = 2;  // of w, for one subgroup; up to 2
layout(constant_id = 2) const uint FRAGMENTS_M = 1;  // of x; up to 8
layout(constant_id = 3) const uint SUBGROUPS_N = 1;
layout(constant_id = 4) const uint SUBGROUPS_M = 1;  // the remaining subgroups take turns along k
layout(constant_id = 6) const uint X_AHEAD = 1;      // units of x fetched ahead; 0 leaves it to the compiler
// For a few rows, narrowing x here into shared memory is cheaper than a pass of narrow_rows.comp. If MIRRORED.
layout(constant_id = 7) const uint OWN_ROWS = 0;
layout(constant_id = 8) const uint OWN_STEPS = 0;
layout(constant_id = 9) const uint X_TYPE = F32;
// Such rows can also take a prologue.
#include "matmul/prologue_options.glsl"

#define TALL_PARTS (FRAGMENTS_M * OTHER_HEIGHT >= 64)
#include "weights/weights.glsl"

const uint PART_N = OWN_HEIGHT * FRAGMENTS_N, PART_M = OTHER_HEIGHT * FRAGMENTS_M;
const uint TILE_N = PART_N * SUBGROUPS_N, TILE_M = PART_M * SUBGROUPS_M, LANE_ROWS = FRAGMENT_ROWS * FRAGMENTS_N;
const uint PARTS = SUBGROUPS_N * SUBGROUPS_M, SLICES = THREADS / LANES / PARTS;
// Four lanes share a step of weights, or fewer lanes take several turns at it. A unit is the fewest whole pieces of a
// lane's share that make whole products.
const uint STEP_TURNS = 4 / K_LANES;
const uint UNIT_PIECES = LANE_DEPTH > 8 ? 2 : 1, UNIT_PRODUCTS = LANE_DEPTH < 8 ? 2 : 1;
const uint UNITS = SHARE_PIECES / UNIT_PIECES, UNIT_VECTORS = UNIT_PRODUCTS * OTHER_LENGTH / 8;
const uint X_LANES = OTHER_HEIGHT * DEPTH / OTHER_LENGTH;  // those that hold different elements of x
const uint TURN_LOADS = UNITS * FRAGMENTS_M, X_RING = X_AHEAD > 0 ? X_AHEAD : 1;
const uint PEAK_ROWS = OWN_ROWS > 0 ? OWN_ROWS : 1;
const uint SUM_PITCH = PART_N / 4 + 1;  // one spare vector keeps the rows in different banks

#include "matmul/matmul.glsl"
#include "matmul/scaled_tile.glsl"

uint partN, partM, slice, firstTurn, endTurn;

uint quadOf(uint turn, uint part) { return turn % STEP_TURNS * K_LANES + part; }

#include "matmul/own_rows.glsl"
#define LEAST_LANES LANES
#include "matmul/ranked_experts.glsl"
#include "matmul/weighed_experts.glsl"

const uint SUM_ROWS = WEIGHS ? 1 : OWN_ROWS > 0 ? OWN_ROWS : OTHER_HEIGHT;
shared vec4 partSums[THREADS / LANES * SUM_ROWS * SUM_PITCH];

Sums sums[FRAGMENTS_N * FRAGMENTS_M];
Share shares[LANE_ROWS];
Sixteen xUnits[X_RING];
float gains[LANE_ROWS];
Own front[FRAGMENTS_N], back[FRAGMENTS_N];  // a unit's products

// Fetches run ahead of the sums; past the end they repeat the last turn. A branch instead would cost a tenth, by
// keeping the compiler from starting the loads early.
void fetchWeights(uint turn) {
    turn = min(turn, endTurn - 1);
    EACH_OF_4(r, LANE_ROWS, Row row = tileWeightRow(partN + ownRow(), r * ROW_SPAN / 8);
              shares[r] = fetchShare(row, turn / STEP_TURNS, quadOf(turn, kPart())))
}

uvec4 fetchVector(uint turn, uint vector, uint fragment) {
    uint row = WEIGHS ? slicePair() : min(ownRow(), tile.rows - 1);
    uint lane = MIRRORED ? row * K_LANES + kPart() : gl_SubgroupInvocationID % X_LANES;
    if (OWN_ROWS > 0) return ownX[((turn - firstTurn) * SHARE_PIECES + vector) * OWN_ROWS * K_LANES + lane];
    uint paddedK = FIXED_K != 0 ? ceilDiv(FIXED_K, 128) * 128 : p.xStride;
    Address start = rowAddress(p.x, tile.xRow + partM, paddedK, F16);
    start += (turn * UNITS * UNIT_VECTORS * X_LANES + lane) * 16;
    return Words4(start + (fragment * (OTHER_HEIGHT / 8) * paddedK + vector * X_LANES) * 16).at[0];
}

Sixteen fetchX(uint turn, uint load) {
    uint first = load / FRAGMENTS_M * UNIT_VECTORS, fragment = load % FRAGMENTS_M;
    turn = min(turn, endTurn - 1);
    Sixteen words = Sixteen(fetchVector(turn, first, fragment), uvec4(0));
    if (UNIT_VECTORS > 1) words.back = fetchVector(turn, first + 1, fragment);
    return words;
}

Sixteen decodeUnit(uint unit, uint r) {
    Sixteen words = Sixteen(decodeShare(shares[r], unit * UNIT_PIECES, gains[r]), uvec4(0));
    if (UNIT_PIECES > 1) words.back = decodeShare(shares[r], (2 * unit + 1) % 4, gains[r]);
    return words;
}

void decodeFragments(uint unit, uint j) {
    Sixteen upper = decodeUnit(unit, FRAGMENT_ROWS * j), lower = upper;
    if (FRAGMENT_ROWS > 1) lower = decodeUnit(unit, FRAGMENT_ROWS * j + FRAGMENT_ROWS - 1);
    front[j] = ownFragment(upper, lower);
    if (UNIT_PRODUCTS > 1) back[j] = ownFragment(wordsFrom(upper, ROW_WORDS), wordsFrom(lower, ROW_WORDS));
}

void multiplyFragments(uint turn, uint unit, uint i) {
    uint load = unit * FRAGMENTS_M + i, next = load + X_AHEAD, first = i * FRAGMENTS_N;
    Sixteen words = xUnits[load % X_RING];
    if (X_AHEAD == 0) words = fetchX(turn, load);
    Other x = otherFragment(words);
    EACH_OF_2(j, FRAGMENTS_N, sums[first + j] = multiplyAdd(front[j], x, sums[first + j]))
    if (UNIT_PRODUCTS > 1) {
        x = otherFragment(wordsFrom(words, OTHER_LENGTH / 2));
        EACH_OF_2(j, FRAGMENTS_N, sums[first + j] = multiplyAdd(back[j], x, sums[first + j]))
    }
    if (X_AHEAD > 0) xUnits[load % X_RING] = fetchX(turn + next / TURN_LOADS * K_SLICES, next % TURN_LOADS);
}

void multiplyUnit(uint turn, uint unit) {
    EACH_OF_2(j, FRAGMENTS_N, decodeFragments(unit, j))
    if (unit == UNITS - 1) fetchWeights(turn + K_SLICES);
    EACH_OF_8(i, FRAGMENTS_M, multiplyFragments(turn, unit, i))
}

void multiplyTurns(uint turn) {
    [[dont_unroll]] for (; turn < endTurn; turn += K_SLICES) {
        EACH_OF_4(unit, UNITS, multiplyUnit(turn, unit))
    }
}

void clearSums(uint i) { EACH_OF_2(j, FRAGMENTS_N, sums[i * FRAGMENTS_N + j] = noSums()) }

void syncSlices() {
    if (SLICES > 1) barrier();
    else subgroupBarrier();
}

void shareSums(Eight values, uint j) {
    UNROLL for (uint n = 0; n < SUM_LENGTH; n++) {
        uint row = otherRowOf(n % ROW_SUMS), column = OWN_HEIGHT * j + ROW_SPAN * (n / ROW_SUMS) + ownRow();
        uint at = (gl_SubgroupID * SUM_ROWS + row) * SUM_PITCH + column / 4;
        uint r = FRAGMENT_ROWS * j + n / ROW_SUMS;
        float sum = values[n / 4][n % 4];
        if (row < SUM_ROWS) partSums[at][column % 4] = WEIGHS ? weighedSum(sum, r, gains[r]) : sum;
    }
}

void shareFragments(uint i) { EACH_OF_2(j, FRAGMENTS_N, shareSums(valuesOf(sums[i * FRAGMENTS_N + j]), j)) }

// Adds up the slices through shared memory, which also turns the sums into rows of y.
void finishFragments(uint i) {
    EACH_OF_8(fragment, FRAGMENTS_M, if (i == fragment) shareFragments(fragment))
    syncSlices();
    for (uint four = slice * LANES + gl_SubgroupInvocationID; four < SUM_ROWS * PART_N / 4; four += SLICES * LANES) {
        uint row = four / (PART_N / 4), column = four % (PART_N / 4);
        vec4 total = vec4(0);
        UNROLL for (uint s = 0; s < SLICES; s++)
            total += partSums[((s * PARTS + gl_SubgroupID % PARTS) * SUM_ROWS + row) * SUM_PITCH + column];
        if (WEIGHS) finishWeighedFour(partN + 4 * column, total);
        else finishScaledFour(partM + OTHER_HEIGHT * i + row, partN + 4 * column, total);
    }
    if (i + 1 < FRAGMENTS_M) syncSlices();
}

void main() {
    if (!findTile()) return;
    partN = gl_SubgroupID % SUBGROUPS_N * PART_N;
    partM = gl_SubgroupID / SUBGROUPS_N % SUBGROUPS_M * PART_M;
    slice = SLICES > 1 ? gl_SubgroupID / PARTS : 0;
    firstTurn = tile.kFirst / STEP_WEIGHTS * STEP_TURNS;
    endTurn = ceilDiv(tile.kEnd, STEP_WEIGHTS) * STEP_TURNS;

    // Every first load is under way before anything waits for one.
    uint turn = firstTurn + (WEIGHS ? slice % K_SLICES : slice), firstColumn = partN + ownRow();
    if (WEIGHS) takeExpert();
    if (OWN_ROWS > 0) fetchOwnRows();
    if (RANKED > 0) placeRankedTile();
    uint exponents[LANE_ROWS];
    UNROLL for (uint r = 0; r < LANE_ROWS; r++) exponents[r] = weightExponent(firstColumn + ROW_SPAN * r);
    fetchWeights(turn);
    UNROLL for (uint r = 0; r < LANE_ROWS; r++) pairBiases[r] = pairBias(firstColumn + ROW_SPAN * r);
    loadTable();
    if (OWN_ROWS > 0) narrowOwnRows();
    EACH_OF_8(load, X_AHEAD, xUnits[load] = fetchX(turn, load))
    if (OWN_ROWS == 0) loadActivationShifts();
    UNROLL for (uint r = 0; r < LANE_ROWS; r++) {
        gains[r] = gainOf(exponents[r]);
        if (rowPart() == 0 && partM == 0 && slice == 0) wShifts[firstColumn + ROW_SPAN * r] = shiftOf(exponents[r]);
    }
    EACH_OF_8(i, FRAGMENTS_M, clearSums(i))

#ifdef DENSE
    uint extremes = 0;
    UNROLL for (uint r = 0; r < LANE_ROWS; r++) extremes += uint(!canRebias(exponents[r]));
    if (canRebias(UNSCALED) && subgroupMax(extremes) == 0) {
        rebiases = true;
        multiplyTurns(turn);
    } else
#endif
    multiplyTurns(turn);

    if (SLICES == 1) barrier();  // the shifts were written by other subgroups
    [[dont_unroll]] for (uint i = 0; i < FRAGMENTS_M; i++) finishFragments(i);
}
