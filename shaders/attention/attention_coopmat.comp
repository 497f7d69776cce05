#version 460
// FlashAttention-2 on the coopmat path, on any device. A subgroup owns one matrix's worth of rows. Nothing says
// which lane holds which score, so the scores pass through shared memory for their softmax.
#include "lib/common.glsl"
#include "lib/matrix_arrays.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"

layout(constant_id = 1) const uint TILE_ROWS = 64;
layout(constant_id = 2) const uint TILE_KEYS = 32;
layout(constant_id = 3) const uint SHAPE_M = 16;  // a shape that the device advertises
layout(constant_id = 4) const uint SHAPE_N = 16;
layout(constant_id = 5) const uint SHAPE_K = 16;

const uint SLICES = 1;

// Mesa inlines every copy of a hand-unrolled body before it drops the unused ones, which would take it many seconds.
#undef EACH_OF_16
#define EACH_OF_16(i, count, body) UNROLL for (uint i = 0; i < count; i++) { body; }

#define SHARED_TILES
#include "attention/tile.glsl"
#include "attention/half_tiles.glsl"

const uint ROW_LANES = THREADS / TILE_ROWS, LANE_KEYS = TILE_KEYS / ROW_LANES;  // neighbouring lanes share a row
const uint SCORE_PITCH = TILE_KEYS + 4, WEIGHT_PITCH = TILE_KEYS + 8;
const uint KEY_MATRICES = TILE_KEYS / SHAPE_N, VALUE_MATRICES = V_PART / SHAPE_N;

#define MatrixA coopmat<float16_t, gl_ScopeSubgroup, SHAPE_M, SHAPE_K, gl_MatrixUseA>
#define MatrixB coopmat<float16_t, gl_ScopeSubgroup, SHAPE_K, SHAPE_N, gl_MatrixUseB>
#define MatrixSums coopmat<float, gl_ScopeSubgroup, SHAPE_M, SHAPE_N, gl_MatrixUseAccumulator>
#define ROW_MAJOR gl_CooperativeMatrixLayoutRowMajor

shared uvec4 queryTile[TILE_ROWS * K_PITCH];
shared float scoreTile[TILE_ROWS * SCORE_PITCH];  // also carries the shrink factors in, and the sums out
shared float16_t weightTile[TILE_ROWS * WEIGHT_PITCH];

uint firstRow, row, rowLane, qExponent;
Softmax softmax = NO_KEYS;  // each lane sums its own weights, until the end
MatrixSums products[KEY_MATRICES], sums[VALUE_MATRICES];

void stageQuery() {
    qExponent = queryExponent(row);
    for (uint piece = rowLane; piece < K_PIECES; piece += ROW_LANES) {
        Eight values = piece < D / 8 ? loadEight(queryAddress(row), piece, Q_TYPE) : Eight(0);
        queryTile[row * K_PITCH + piece] = packEight(amplified(values, gainOf(qExponent)));
    }
}

void multiplyKeys(MatrixA queries, uint piece, uint j) {
    MatrixB keys;
    coopMatLoad(keys, kvTile, j * SHAPE_N * K_PITCH + piece, K_PITCH, gl_CooperativeMatrixLayoutColumnMajor);
    products[j] = coopMatMulAdd(queries, keys, products[j]);
}

void findScores() {
    EACH_OF_4(j, KEY_MATRICES, products[j] = (MatrixSums(0)))
    for (uint piece = 0; piece < K_PIECES; piece += SHAPE_K / 8) {
        MatrixA queries;
        coopMatLoad(queries, queryTile, firstRow * K_PITCH + piece, K_PITCH, ROW_MAJOR);
        EACH_OF_4(j, KEY_MATRICES, multiplyKeys(queries, piece, j))
    }
    EACH_OF_4(j, KEY_MATRICES,
              coopMatStore(products[j], scoreTile, firstRow * SCORE_PITCH + j * SHAPE_N, SCORE_PITCH, ROW_MAJOR))
    subgroupBarrier();
}

void weighScores(uint tileKey, float valueShrink) {
    float scores[LANE_KEYS], top = LOWEST, scale = scoreScale(qExponent);
    UNROLL for (uint i = 0; i < LANE_KEYS; i++)
        scores[i] = scoreTile[row * SCORE_PITCH + i * ROW_LANES + rowLane] * scale;
    if (needsAdjusting(tileKey, TILE_KEYS)) {
        Query query = queryOf(row);
        EACH_OF_16(i, LANE_KEYS, scores[i] = adjustScore(scores[i], query, tileKey + i * ROW_LANES + rowLane))
    }
    UNROLL for (uint i = 0; i < LANE_KEYS; i++) top = max(top, scores[i]);
    UNROLL for (uint other = 1; other < ROW_LANES; other *= 2) top = max(top, subgroupShuffleXor(top, other));
    float shrink = raiseTop(softmax, top) * valueShrink;
    UNROLL for (uint i = 0; i < LANE_KEYS; i++) {
        float weight = weightOf(scores[i], softmax.top);
        softmax.sum += weight;
        weightTile[row * WEIGHT_PITCH + i * ROW_LANES + rowLane] = float16_t(weight);
    }
    UNROLL for (uint i = 0; i < SHAPE_N / ROW_LANES; i++)
        scoreTile[row * SCORE_PITCH + i * ROW_LANES + rowLane] = shrink;
    subgroupBarrier();
}

void multiplyValues(MatrixA weights, uint key, uint j) {
    MatrixB values;
    coopMatLoad(values, kvTile, VALUES_AT + key * V_PITCH + j * SHAPE_N / 8, V_PITCH, ROW_MAJOR);
    sums[j] = coopMatMulAdd(weights, values, sums[j]);
}

void addValues() {
    MatrixSums shrinks;
    coopMatLoad(shrinks, scoreTile, firstRow * SCORE_PITCH, SCORE_PITCH, ROW_MAJOR);
    EACH_OF_16(j, VALUE_MATRICES, sums[j] = sums[j] * shrinks)
    [[dont_unroll]] for (uint key = 0; key < TILE_KEYS; key += SHAPE_K) {
        MatrixA weights;
        coopMatLoad(weights, weightTile, firstRow * WEIGHT_PITCH + key, WEIGHT_PITCH, ROW_MAJOR);
        EACH_OF_16(j, VALUE_MATRICES, multiplyValues(weights, key, j))
    }
}

void main() {
    if (!findTile()) return;
    fetchFirstTiles();
    loadIq4Table();
    firstRow = gl_SubgroupID * SHAPE_M;
    row = firstRow + gl_SubgroupInvocationID / ROW_LANES;
    rowLane = gl_SubgroupInvocationID % ROW_LANES;
    stageQuery();
    EACH_OF_16(j, VALUE_MATRICES, sums[j] = (MatrixSums(0)))

    [[dont_unroll]] for (uint tileKey = tile.keyFirst; tileKey < tile.keyEnd; tileKey += TILE_KEYS) {
        float valueShrink = readyKeys(tileKey);
        // A subgroup with no rows works too: lavapipe needs every subgroup to meet the same subgroup barriers.
        findScores();
        readyValues(tileKey);
        weighScores(tileKey, valueShrink);
        addValues();
    }

    UNROLL for (uint other = 1; other < ROW_LANES; other *= 2) softmax.sum += subgroupShuffleXor(softmax.sum, other);
    RowEnd end = finishRow(row, 0, softmax, rowLane == 0);
    [[dont_unroll]] for (uint j = 0; j < VALUE_MATRICES; j++) {
        subgroupBarrier();
        EACH_OF_16(each, VALUE_MATRICES,
                   if (each == j) coopMatStore(sums[each], scoreTile, firstRow * SCORE_PITCH, SCORE_PITCH, ROW_MAJOR))
        subgroupBarrier();
        for (uint column = 2 * rowLane; column < SHAPE_N; column += 2 * ROW_LANES) {
            vec2 two = vec2(scoreTile[row * SCORE_PITCH + column], scoreTile[row * SCORE_PITCH + column + 1]);
            storeSums(end, row, j * SHAPE_N + column, two);
        }
    }
}
