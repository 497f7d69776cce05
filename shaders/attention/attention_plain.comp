#version 460
// FlashAttention-2 in float32, with no matrices, subgroup operations or float16 arithmetic. Queries and keys pass
// through shared memory CHUNK_D columns at a time, so any head size fits. ROW_THREADS invocations share PART_ROWS
// rows: they split the keys for the scores, and then the columns for the weighted sums.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"

layout(constant_id = 1) const uint PART_ROWS = 4;  // up to 8
layout(constant_id = 2) const uint PART_KEYS = 4;  // up to 4
layout(constant_id = 3) const uint ROW_THREADS = 16;
layout(constant_id = 4) const uint CHUNK_D = 32;
layout(constant_id = 5) const uint CHUNK_KEYS = 16;  // of values, at a time
layout(constant_id = 6) const uint UNROLLED = 1;  // turns of the two inner loops; up to 4

const uint ROW_GROUPS = THREADS / ROW_THREADS, TILE_ROWS = PART_ROWS * ROW_GROUPS, TILE_KEYS = PART_KEYS * ROW_THREADS;
const uint SLICES = 1;

#include "attention/tile.glsl"

// All in vectors of four. One spare vector keeps rows in different banks.
const uint PITCH = CHUNK_D / 4 + 1, WEIGHT_PITCH = TILE_KEYS / 4 + 1, V_PITCH = V_PART / 4;
const uint PART_FOURS = (V_PITCH + ROW_THREADS - 1) / ROW_THREADS;  // up to 2
const uint KEYS_AT = TILE_ROWS * PITCH, VALUES_AT = TILE_ROWS * WEIGHT_PITCH;
const uint SCORING_END = KEYS_AT + TILE_KEYS * PITCH, SUMMING_END = VALUES_AT + CHUNK_KEYS * V_PITCH;
const uint PARTS_AT = SCORING_END > VALUES_AT ? SCORING_END : VALUES_AT;
const uint PARTS_END = PARTS_AT + TILE_ROWS * ROW_THREADS / 4;

// Queries and keys, then each invocation's part of a row's top, then weights and values.
shared vec4 staged[PARTS_END > SUMMING_END ? PARTS_END : SUMMING_END];
shared Address queryRows[TILE_ROWS];
shared uint qExponents[TILE_ROWS], tileExponents[2];

uint rowGroup, rowThread;
float scores[PART_ROWS * PART_KEYS];
vec4 sums[PART_ROWS * PART_FOURS], operands[PART_KEYS], valueRows[4 * PART_FOURS];
Softmax softmaxes[PART_ROWS];  // each invocation sums its own weights, until the end

uint rowOf(uint i) { return i * ROW_GROUPS + rowGroup; }
uint keyOf(uint j) { return j * ROW_THREADS + rowThread; }
uint fourOf(uint c) { return c * ROW_THREADS + rowThread; }

void stageEight(uint at, Eight values) {
    staged[at] = values[0];
    staged[at + 1] = values[1];
}

// Returns as `adoptExponents` does.
float findExponents(uint tileKey) {
    if (!KV_SCALED) return 1;
    vec2 peaks = vec2(0);
    for (uint i = gl_LocalInvocationIndex; K_SCALED && i < TILE_KEYS * D / 8; i += THREADS)
        peaks.x = max(peaks.x, peakOf(widenEight(fetchKey(tileKey + i / (D / 8), i % (D / 8)), K_TYPE)));
    for (uint i = gl_LocalInvocationIndex; V_SCALED && i < TILE_KEYS * V_PART / 8; i += THREADS)
        peaks.y = max(peaks.y, peakOf(widenEight(fetchValue(tileKey + i / (V_PART / 8), i % (V_PART / 8)), V_TYPE)));
    if (gl_LocalInvocationIndex < 2) tileExponents[gl_LocalInvocationIndex] = 0;
    barrier();
    UNROLL for (uint i = 0; i < 2; i++) atomicMax(tileExponents[i], exponentOf(peaks[i]));
    barrier();
    return adoptExponents(uvec2(tileExponents[0], tileExponents[1]));
}

uint exponentOfRow(uint row) { return Q_TYPE == F16 ? UNSCALED : qExponents[row]; }

Eight loadQuery(uint row, uint piece) {
    return piece < D / 8 ? amplified(loadEight(queryRows[row], piece, Q_TYPE), gainOf(exponentOfRow(row))) : Eight(0);
}

void stageQueriesAndKeys(uint tileKey, uint firstPiece) {
    const uint PIECES = CHUNK_D / 8;
    UNROLL for (uint first = 0; first < TILE_ROWS * PIECES; first += THREADS) {
        uint index = first + gl_LocalInvocationIndex, row = index / PIECES, piece = firstPiece + index % PIECES;
        if (TILE_ROWS * PIECES % THREADS == 0 || row < TILE_ROWS)
            stageEight(row * PITCH + index % PIECES * 2, loadQuery(row, piece));
    }
    UNROLL for (uint first = 0; first < TILE_KEYS * PIECES; first += THREADS) {
        uint index = first + gl_LocalInvocationIndex, key = index / PIECES, piece = firstPiece + index % PIECES;
        if (TILE_KEYS * PIECES % THREADS == 0 || key < TILE_KEYS)
            stageEight(KEYS_AT + key * PITCH + index % PIECES * 2,
                       decodeKv(fetchKey(tileKey + key, piece), piece, K_TYPE, gainOf(kExponent)));
    }
}

void stageValues(uint firstKey) {
    const uint PIECES = V_PART / 8;
    UNROLL for (uint first = 0; first < CHUNK_KEYS * PIECES; first += THREADS) {
        uint index = first + gl_LocalInvocationIndex, key = index / PIECES, piece = index % PIECES;
        if (CHUNK_KEYS * PIECES % THREADS == 0 || key < CHUNK_KEYS)
            stageEight(VALUES_AT + 2 * index,
                       decodeKv(fetchValue(firstKey + key, piece), tile.column / 8 + piece, V_TYPE, gainOf(vExponent)));
    }
}

void scoreRow(uint i, uint four) {
    vec4 query = staged[rowOf(i) * PITCH + four];
    EACH_OF_4(j, PART_KEYS, scores[i * PART_KEYS + j] = addProducts(query, operands[j], scores[i * PART_KEYS + j]))
}

void scoreFour(uint four) {
    EACH_OF_4(j, PART_KEYS, operands[j] = staged[KEYS_AT + keyOf(j) * PITCH + four])
    EACH_OF_8(i, PART_ROWS, scoreRow(i, four))
}

void findScores(uint tileKey) {
    UNROLL for (uint i = 0; i < PART_ROWS * PART_KEYS; i++) scores[i] = 0;
    [[dont_unroll]] for (uint piece = 0; piece < D / 8; piece += CHUNK_D / 8) {
        barrier();
        stageQueriesAndKeys(tileKey, piece);
        barrier();
        for (uint four = 0; four < CHUNK_D / 4; four += UNROLLED) { EACH_OF_4(u, UNROLLED, scoreFour(four + u)) }
    }
    UNROLL for (uint i = 0; i < PART_ROWS * PART_KEYS; i++) scores[i] *= scoreScale(exponentOfRow(rowOf(i / PART_KEYS)));
}

void adjustRow(uint i, uint tileKey) {
    Query query = queryOf(rowOf(i));
    EACH_OF_4(j, PART_KEYS,
              scores[i * PART_KEYS + j] = adjustScore(scores[i * PART_KEYS + j], query, tileKey + keyOf(j)))
}

void sharePart(uint i, float value) {
    staged[PARTS_AT + rowOf(i) * ROW_THREADS / 4 + rowThread / 4][rowThread % 4] = value;
}

void shareTop(uint i) {
    float top = LOWEST;
    EACH_OF_4(j, PART_KEYS, top = max(top, scores[i * PART_KEYS + j]))
    sharePart(i, top);
}

void weighRow(uint i, float valueShrink) {
    vec4 tops = vec4(LOWEST);
    UNROLL for (uint four = 0; four < ROW_THREADS / 4; four++)
        tops = max(tops, staged[PARTS_AT + rowOf(i) * ROW_THREADS / 4 + four]);
    float shrink = raiseTop(softmaxes[i], max(max(tops.x, tops.y), max(tops.z, tops.w))) * valueShrink;
    EACH_OF_2(c, PART_FOURS, sums[i * PART_FOURS + c] *= shrink)
    EACH_OF_4(j, PART_KEYS, float weight = weightOf(scores[i * PART_KEYS + j], softmaxes[i].top);
              softmaxes[i].sum += weight; staged[rowOf(i) * WEIGHT_PITCH + keyOf(j) / 4][keyOf(j) % 4] = weight)
}

void loadValueRow(uint key, uint e) {
    EACH_OF_2(c, PART_FOURS,
              valueRows[4 * c + e] = staged[VALUES_AT + (key + e) * V_PITCH + min(fourOf(c), V_PITCH - 1)])
}

vec4 addWeighted(vec4 sum, vec4 weights, uint c) {
    sum = fma(weights.yyyy, valueRows[4 * c + 1], fma(weights.xxxx, valueRows[4 * c], sum));
    return fma(weights.wwww, valueRows[4 * c + 3], fma(weights.zzzz, valueRows[4 * c + 2], sum));
}

void sumRow(uint i, uint key) {
    vec4 weights = staged[rowOf(i) * WEIGHT_PITCH + key / 4];
    EACH_OF_2(c, PART_FOURS, sums[i * PART_FOURS + c] = addWeighted(sums[i * PART_FOURS + c], weights, c))
}

void sumFourKeys(uint chunk, uint key) {
    EACH_OF_4(e, 4, loadValueRow(key, e))
    EACH_OF_8(i, PART_ROWS, sumRow(i, chunk + key))
}

void addValues(uint tileKey) {
    [[dont_unroll]] for (uint chunk = 0; chunk < TILE_KEYS; chunk += CHUNK_KEYS) {
        barrier();
        stageValues(tileKey + chunk);
        barrier();
        for (uint key = 0; key < CHUNK_KEYS; key += 4 * UNROLLED) {
            EACH_OF_4(u, UNROLLED, sumFourKeys(chunk, key + 4 * u))
        }
    }
}

void endRow(uint i) {
    vec4 parts = vec4(0);
    UNROLL for (uint four = 0; four < ROW_THREADS / 4; four++)
        parts += staged[PARTS_AT + rowOf(i) * ROW_THREADS / 4 + four];
    RowEnd end = finishRow(rowOf(i), 0, Softmax(softmaxes[i].top, dot(parts, vec4(1))), rowThread == 0);
    EACH_OF_2(c, PART_FOURS, vec4 values = sums[i * PART_FOURS + c];
              storeSums(end, rowOf(i), 4 * fourOf(c), values.xy);
              storeSums(end, rowOf(i), 4 * fourOf(c) + 2, values.zw))
}

void main() {
    if (!findTile()) return;
    loadIq4Table();
    if (gl_LocalInvocationIndex < TILE_ROWS) {
        queryRows[gl_LocalInvocationIndex] = queryAddress(gl_LocalInvocationIndex);
        qExponents[gl_LocalInvocationIndex] = queryExponent(gl_LocalInvocationIndex);
    }
    rowGroup = gl_LocalInvocationIndex / ROW_THREADS;
    rowThread = gl_LocalInvocationIndex % ROW_THREADS;
    UNROLL for (uint i = 0; i < PART_ROWS * PART_FOURS; i++) sums[i] = vec4(0);
    UNROLL for (uint i = 0; i < PART_ROWS; i++) softmaxes[i] = NO_KEYS;

    [[dont_unroll]] for (uint tileKey = tile.keyFirst; tileKey < tile.keyEnd; tileKey += TILE_KEYS) {
        float valueShrink = findExponents(tileKey);
        findScores(tileKey);
        if (needsAdjusting(tileKey, TILE_KEYS)) { EACH_OF_8(i, PART_ROWS, adjustRow(i, tileKey)) }
        EACH_OF_8(i, PART_ROWS, shareTop(i))
        barrier();
        EACH_OF_8(i, PART_ROWS, weighRow(i, valueShrink))
        addValues(tileKey);
    }

    barrier();
    EACH_OF_8(i, PART_ROWS, sharePart(i, softmaxes[i].sum))
    barrier();
    EACH_OF_8(i, PART_ROWS, endRow(i))
}
