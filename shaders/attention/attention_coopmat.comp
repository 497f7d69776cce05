#version 460
// FlashAttention-2 on the coopmat path, on any device. A subgroup owns one matrix's worth of rows. Nothing says which
// lane holds which score, so a row's top can be found only through shared memory. That is rarely needed: weights may
// be relative to any number that is near enough to the top, so it is raised only when one would overflow.
#extension GL_KHR_shader_subgroup_vote : require
#include "lib/common.glsl"
#include "lib/matrix_arrays.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"

layout(constant_id = 1) const uint TILE_ROWS = 64;
layout(constant_id = 2) const uint TILE_KEYS = 32;  // up to four matrices
layout(constant_id = 3) const uint SHAPE_M = 16;    // a shape that the device advertises
layout(constant_id = 4) const uint SHAPE_N = 16;
layout(constant_id = 5) const uint SHAPE_K = 16;
layout(constant_id = 6) const bool MAY_DIVERGE = true;  // lavapipe needs every subgroup to meet the same barriers
layout(constant_id = 7) const bool KEEPS_QUERIES = true;  // in registers, and not in shared memory

const uint SLICES = 1;

#define SHARED_TILES
#include "attention/tile.glsl"
#include "attention/half_tiles.glsl"

const uint ROW_LANES = THREADS / TILE_ROWS, LANE_FOURS = SHAPE_N / 4 / ROW_LANES;  // neighbouring lanes share a row
const uint KEY_MATRICES = TILE_KEYS / SHAPE_N, VALUE_MATRICES = V_PART / SHAPE_N, D_STEPS = K_PIECES * 8 / SHAPE_K;
// A query's low parts follow its high ones.
const uint Q_PIECES = (Q_SPLIT ? 2 : 1) * K_PIECES, Q_STEPS = Q_PIECES * 8 / SHAPE_K, Q_PITCH = Q_PIECES + 1;
const uint PITCH = (TILE_KEYS / 8 > SHAPE_N / 4 ? TILE_KEYS / 8 : SHAPE_N / 4) + 1;
// A top is set this far above the highest score, and a score may pass it by LEEWAY before its weight nears 2^16.
const float HEADROOM = 1.5, LEEWAY = 1.3;

#define MatrixA coopmat<float16_t, gl_ScopeSubgroup, SHAPE_M, SHAPE_K, gl_MatrixUseA>
#define MatrixB coopmat<float16_t, gl_ScopeSubgroup, SHAPE_K, SHAPE_N, gl_MatrixUseB>
#define Floats coopmat<float, gl_ScopeSubgroup, SHAPE_M, SHAPE_N, gl_MatrixUseAccumulator>
#define Halves coopmat<float16_t, gl_ScopeSubgroup, SHAPE_M, SHAPE_N, gl_MatrixUseAccumulator>
#define ROW_MAJOR gl_CooperativeMatrixLayoutRowMajor
#define COLUMN_MAJOR gl_CooperativeMatrixLayoutColumnMajor
#define EACH_ELEMENT(e, matrix) UNROLL for (int e = 0; e < matrix.length(); e++)

shared uvec4 exchange[TILE_ROWS * PITCH];  // between a subgroup's matrices and the lanes that own its rows
shared uvec4 queryTile[KEEPS_QUERIES ? 1 : TILE_ROWS * Q_PITCH];

uint firstRow, row, rowLane, qExponent;
float top = LOWEST;
MatrixA queries[KEEPS_QUERIES ? Q_STEPS : 1];
Floats scores[KEY_MATRICES], sums[VALUE_MATRICES];
Floats tops, weightSums;  // a row's top in all its columns; and columns that add up to its sum

void putFloats(Floats floats) {
    subgroupBarrier();
    coopMatStore(floats, exchange, firstRow * PITCH, PITCH, ROW_MAJOR);
    subgroupBarrier();
}

Floats takeFloats() {
    Floats floats;
    subgroupBarrier();
    coopMatLoad(floats, exchange, firstRow * PITCH, PITCH, ROW_MAJOR);
    subgroupBarrier();
    return floats;
}

uint fourOf(uint i) { return i * ROW_LANES + rowLane; }
vec4 readFour(uint i) { return uintBitsToFloat(exchange[row * PITCH + fourOf(i)]); }
void writeFour(uint i, vec4 values) { exchange[row * PITCH + fourOf(i)] = floatBitsToUint(values); }

Floats inAllColumns(float ofRow) {
    subgroupBarrier();
    UNROLL for (uint i = 0; i < LANE_FOURS; i++) writeFour(i, vec4(ofRow));
    return takeFloats();
}

uvec4 queryPiece(uint piece) {
    bool isLow = Q_SPLIT && piece >= K_PIECES;
    piece -= isLow ? K_PIECES : 0;
    if (piece >= D / 8) return uvec4(0);
    return narrowQuery(fetchDense(queryAddress(row), piece, Q_TYPE), gainOf(qExponent), isLow);
}

MatrixA queryMatrix(uint step) {
    MatrixA matrix;
    for (uint i = rowLane; i < SHAPE_K / 8; i += ROW_LANES)
        exchange[row * PITCH + i] = queryPiece(step * SHAPE_K / 8 + i);
    subgroupBarrier();
    coopMatLoad(matrix, exchange, firstRow * PITCH, PITCH, ROW_MAJOR);
    subgroupBarrier();
    return matrix;
}

void loadQueries() {
    qExponent = queryExponent(row);
    if (KEEPS_QUERIES) UNROLL for (uint step = 0; step < Q_STEPS; step++) queries[step] = queryMatrix(step);
    else for (uint piece = rowLane; piece < Q_PIECES; piece += ROW_LANES)
        queryTile[row * Q_PITCH + piece] = queryPiece(piece);
}

MatrixA queriesAt(uint step) {
    MatrixA query = queries[KEEPS_QUERIES ? step : 0];
    if (!KEEPS_QUERIES) coopMatLoad(query, queryTile, firstRow * Q_PITCH + step * SHAPE_K / 8, Q_PITCH, ROW_MAJOR);
    return query;
}

MatrixB keysOf(uint j, uint step) {
    MatrixB keys;
    coopMatLoad(keys, kvTile, j * SHAPE_N * K_PITCH + step * SHAPE_K / 8, K_PITCH, COLUMN_MAJOR);
    return keys;
}

void multiplyKeys(uint step) {
    MatrixA query = queriesAt(step), lowQuery = query;
    if (Q_SPLIT) lowQuery = queriesAt(Q_STEPS - D_STEPS + step);
    UNROLL for (uint j = 0; j < KEY_MATRICES; j++) {
        MatrixB keys = keysOf(j, step);
        scores[j] = coopMatMulAdd(query, keys, scores[j]);
        if (Q_SPLIT) scores[j] = coopMatMulAdd(lowQuery, keys, scores[j]);
        if (K_SPLIT) scores[j] = coopMatMulAdd(query, keysOf(j, D_STEPS + step), scores[j]);
    }
}

void findScores() {
    UNROLL for (uint j = 0; j < KEY_MATRICES; j++) scores[j] = Floats(0);
    if (KEEPS_QUERIES) UNROLL for (uint step = 0; step < D_STEPS; step++) multiplyKeys(step);
    else for (uint step = 0; step < D_STEPS; step++) multiplyKeys(step);
    Floats scales = Floats(scoreScale(UNSCALED));
    if (Q_TYPE != F16) scales = inAllColumns(scoreScale(qExponent));
    UNROLL for (uint j = 0; j < KEY_MATRICES; j++) scores[j] = scores[j] * scales;
}

Floats adjusted(Floats given, uint firstKey) {
    putFloats(given);
    Query query = queryOf(row);
    for (uint i = 0; i < LANE_FOURS; i++) {
        vec4 four = readFour(i);
        UNROLL for (uint e = 0; e < 4; e++) four[e] = adjustScore(four[e], query, firstKey + 4 * fourOf(i) + e);
        writeFour(i, four);
    }
    return takeFloats();
}

void shrinkSums(Floats factors) { UNROLL for (uint j = 0; j < VALUE_MATRICES; j++) sums[j] = sums[j] * factors; }

void raiseTops(Floats highest) {
    putFloats(highest);
    vec4 four = vec4(LOWEST);
    UNROLL for (uint i = 0; i < LANE_FOURS; i++) four = max(four, readFour(i));
    float found = max(max(four.x, four.y), max(four.z, four.w));
    UNROLL for (uint other = 1; other < ROW_LANES; other *= 2) found = max(found, subgroupShuffleXor(found, other));
    Softmax softmax = Softmax(top, 0);
    Floats shrinks = inAllColumns(raiseTop(softmax, found + HEADROOM, 1));
    top = softmax.top;
    tops = inAllColumns(top);
    weightSums = weightSums * shrinks;
    shrinkSums(shrinks);
}

void raiseTopsIfPassed() {
    Floats highest = scores[0];
    bool isPassed = false;
    UNROLL for (uint j = 1; j < KEY_MATRICES; j++) EACH_ELEMENT(e, highest) highest[e] = max(highest[e], scores[j][e]);
    EACH_ELEMENT(e, highest) isPassed = isPassed || gapOf(highest[e], tops[e]) > LEEWAY;
    if (!MAY_DIVERGE || subgroupAny(isPassed)) raiseTops(highest);
}

void weighScores() {
    subgroupBarrier();
    UNROLL for (uint j = 0; j < KEY_MATRICES; j++) {
        Floats weights = scores[j];
        EACH_ELEMENT(e, weights) weights[e] = weightOf(weights[e], tops[e]);
        weightSums = weightSums + weights;
        coopMatStore(Halves(weights), exchange, firstRow * PITCH + j * SHAPE_N / 8, PITCH, ROW_MAJOR);
    }
    subgroupBarrier();
}

void addValues() {
    UNROLL for (uint key = 0; key < TILE_KEYS; key += SHAPE_K) {
        MatrixA weights;
        coopMatLoad(weights, exchange, firstRow * PITCH + key / 8, PITCH, ROW_MAJOR);
        UNROLL for (uint j = 0; j < VALUE_MATRICES; j++) {
            MatrixB values;
            coopMatLoad(values, kvTile, VALUES_AT + key * V_PITCH + j * SHAPE_N / 8, V_PITCH, ROW_MAJOR);
            sums[j] = coopMatMulAdd(weights, values, sums[j]);
        }
    }
}

float sumOfColumns(Floats floats) {
    putFloats(floats);
    float sum = 0;
    UNROLL for (uint i = 0; i < LANE_FOURS; i++) sum += dot(readFour(i), vec4(1));
    UNROLL for (uint other = 1; other < ROW_LANES; other *= 2) sum += subgroupShuffleXor(sum, other);
    return sum;
}

void finishRows() {
    Floats sizes = Floats(0);
    UNROLL for (uint j = 0; j < VALUE_MATRICES; j++) EACH_ELEMENT(e, sizes) sizes[e] += abs(sums[j][e]);
    Softmax softmax = Softmax(top, sumOfColumns(weightSums));
    RowEnd end = finishOrDefer(row, 0, softmax, sumOfColumns(sizes), qExponent, rowLane == 0);
    [[dont_unroll]] for (uint j = 0; j < VALUE_MATRICES; j++) {
        subgroupBarrier();
        EACH_OF_16(each, VALUE_MATRICES,
                   if (each == j) coopMatStore(sums[each], exchange, firstRow * PITCH, PITCH, ROW_MAJOR))
        subgroupBarrier();
        for (uint i = 0; i < LANE_FOURS; i++) {
            storeSums(end, j * SHAPE_N + 4 * fourOf(i), readFour(i).xy);
            storeSums(end, j * SHAPE_N + 4 * fourOf(i) + 2, readFour(i).zw);
        }
    }
}

void main() {
    if (!findTile(groupIndex())) return;
    fetchFirstTiles();
    loadIq4Table();
    firstRow = gl_SubgroupID * SHAPE_M;
    row = firstRow + gl_SubgroupInvocationID / ROW_LANES;
    rowLane = gl_SubgroupInvocationID % ROW_LANES;
    loadQueries();
    tops = Floats(LOWEST);
    weightSums = Floats(0);
    UNROLL for (uint j = 0; j < VALUE_MATRICES; j++) sums[j] = Floats(0);

    [[dont_unroll]] for (uint tileKey = tile.keyFirst; tileKey < tile.keyEnd; tileKey += TILE_KEYS) {
        float valueShrink = readyKeys(tileKey);
        findScores();
        readyValues(tileKey);
        if (needsAdjusting(tileKey, TILE_KEYS)) {
            EACH_OF_4(j, KEY_MATRICES, scores[j] = adjusted(scores[j], tileKey + j * SHAPE_N))
        }
        raiseTopsIfPassed();
        if (V_SCALED && valueShrink != 1) shrinkSums(Floats(valueShrink));
        weighScores();
        addValues();
    }
    finishRows();
    redoDeferredRows();
}
