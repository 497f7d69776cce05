#version 460
// FlashAttention-2 in float32, with no matrices, subgroup operations or float16 arithmetic. Queries and keys pass
// through shared memory CHUNK_D columns at a time, so any head size fits. ROW_THREADS invocations share PART_ROWS
// rows: they split the keys for the scores, and then the columns for the weighted sums.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"

layout(constant_id = 1) const uint PART_ROWS = 4;  // up to 8
layout(constant_id = 2) const uint PART_KEYS = 4;  // up to 8
layout(constant_id = 3) const uint ROW_THREADS = 16;
layout(constant_id = 4) const uint CHUNK_D = 32;
layout(constant_id = 5) const uint CHUNK_KEYS = 16;  // of values, at a time
layout(constant_id = 6) const uint UNROLLED = 1;  // turns of the two inner loops; up to 8

const uint ROW_GROUPS = THREADS / ROW_THREADS, TILE_ROWS = PART_ROWS * ROW_GROUPS, TILE_KEYS = PART_KEYS * ROW_THREADS;
const uint SLICES = 1, SUMMING_TURNS = UNROLLED < CHUNK_KEYS / 4 ? UNROLLED : CHUNK_KEYS / 4;  // up to 4

#include "attention/tile.glsl"

// All in vectors of four. One spare vector keeps rows in different banks.
const uint PITCH = CHUNK_D / 4 + 1, WEIGHT_PITCH = TILE_KEYS / 4 + 1, V_PITCH = V_PART / 4;
const uint PART_FOURS = (V_PITCH + ROW_THREADS - 1) / ROW_THREADS;  // up to 4
const uint KEYS_AT = TILE_ROWS * PITCH, VALUES_AT = TILE_ROWS * WEIGHT_PITCH;
const uint SCORING_END = KEYS_AT + TILE_KEYS * PITCH, SUMMING_END = VALUES_AT + CHUNK_KEYS * V_PITCH;
const uint PARTS_AT = SCORING_END > VALUES_AT ? SCORING_END : VALUES_AT;
const uint PARTS_END = PARTS_AT + TILE_ROWS * ROW_THREADS / 4;

// Queries and keys, then each invocation's part of a row's top, then weights and values.
shared vec4 staged[PARTS_END > SUMMING_END ? PARTS_END : SUMMING_END];
shared Address queryRows[TILE_ROWS];
shared uint qExponents[TILE_ROWS], tileExponents[2];

const uint CHUNK_PIECES = CHUNK_D / 8, V_PIECES = V_PART / 8;
const uint Q_COUNT = TILE_ROWS * CHUNK_PIECES, K_COUNT = TILE_KEYS * CHUNK_PIECES, V_COUNT = CHUNK_KEYS * V_PIECES;
#define LOADS(count) ((count + THREADS - 1) / THREADS)
#define EACH_LOAD(count) UNROLL for (uint load = 0; load < LOADS(count); load++)

// The next chunks wait in registers while these are used.
DensePiece nextQueries[LOADS(Q_COUNT)], nextKeys[LOADS(K_COUNT)], nextValues[LOADS(V_COUNT)];
uint rowGroup, rowThread;
float scores[PART_ROWS * PART_KEYS];
vec4 sums[PART_ROWS * PART_FOURS], operands[PART_KEYS], valueRows[4 * PART_FOURS];
Softmax softmaxes[PART_ROWS];  // each invocation sums its own weights, until the end

uint rowOf(uint i) { return i * ROW_GROUPS + rowGroup; }
uint keyOf(uint j) { return j * ROW_THREADS + rowThread; }
uint fourOf(uint c) { return c * ROW_THREADS + rowThread; }

// Keys are kept with neighbours exchanged, so that the two factors of a product come from different register banks.
vec4 crossed(vec4 four) { return four.yxwz; }

void stageEight(uint at, Eight values) {
    staged[at] = values[0];
    staged[at + 1] = values[1];
}

// Returns as `adoptExponents` does.
float findExponents(uint tileKey) {
    if (!KV_SCALED) return 1;
    vec2 peaks = vec2(0);
    ROLLED for (uint i = gl_LocalInvocationIndex; K_SCALED && i < TILE_KEYS * D / 8; i += THREADS)
        peaks.x = max(peaks.x, peakOf(widenEight(fetchKey(tileKey + i / (D / 8), i % (D / 8)), K_TYPE)));
    ROLLED for (uint i = gl_LocalInvocationIndex; V_SCALED && i < TILE_KEYS * V_PART / 8; i += THREADS)
        peaks.y = max(peaks.y, peakOf(widenEight(fetchValue(tileKey + i / (V_PART / 8), i % (V_PART / 8)), V_TYPE)));
    if (gl_LocalInvocationIndex < 2) tileExponents[gl_LocalInvocationIndex] = 0;
    barrier();
    UNROLL for (uint i = 0; i < 2; i++) atomicMax(tileExponents[i], exponentOf(peaks[i]));
    barrier();
    return adoptExponents(uvec2(tileExponents[0], tileExponents[1]));
}

uint exponentOfRow(uint row) { return Q_TYPE == F16 ? UNSCALED : qExponents[row]; }

// Loads past the last of `count` pieces repeat it.
uint pieceAt(uint load, uint count) {
    uint index = load * THREADS + gl_LocalInvocationIndex;
    return count % THREADS == 0 ? index : min(index, count - 1);
}

bool isOwnLoad(uint load, uint count) {
    return count % THREADS == 0 || load * THREADS + gl_LocalInvocationIndex < count;
}

void fetchQueriesAndKeys(uint tileKey, uint firstPiece) {
    EACH_LOAD(Q_COUNT) {
        uint index = pieceAt(load, Q_COUNT), piece = firstPiece + index % CHUNK_PIECES;
        nextQueries[load] = piece < D / 8 ? fetchDense(queryRows[index / CHUNK_PIECES], piece, Q_TYPE) : ZERO_PIECE;
    }
    EACH_LOAD(K_COUNT) {
        uint index = pieceAt(load, K_COUNT);
        nextKeys[load] = fetchKey(tileKey + index / CHUNK_PIECES, firstPiece + index % CHUNK_PIECES);
    }
}

void fetchValues(uint firstKey) {
    EACH_LOAD(V_COUNT)
        nextValues[load] = fetchValue(firstKey + pieceAt(load, V_COUNT) / V_PIECES, pieceAt(load, V_COUNT) % V_PIECES);
}

void fetchFirstChunks() {
    EACH_LOAD(Q_COUNT) nextQueries[load] = ZERO_PIECE;
    EACH_LOAD(K_COUNT) nextKeys[load] = ZERO_PIECE;
    EACH_LOAD(V_COUNT) nextValues[load] = ZERO_PIECE;
    if (!FETCHES_AHEAD || tile.keyFirst >= tile.keyEnd) return;
    fetchQueriesAndKeys(tile.keyFirst, 0);
    fetchValues(tile.keyFirst);
}

void stageQueriesAndKeys(uint firstPiece) {
    EACH_LOAD(Q_COUNT) {
        uint index = pieceAt(load, Q_COUNT), row = index / CHUNK_PIECES;
        Eight values = amplified(widenEight(nextQueries[load], Q_TYPE), gainOf(exponentOfRow(row)));
        if (isOwnLoad(load, Q_COUNT)) stageEight(row * PITCH + index % CHUNK_PIECES * 2, values);
    }
    EACH_LOAD(K_COUNT) {
        uint index = pieceAt(load, K_COUNT), piece = index % CHUNK_PIECES;
        Eight values = widenKv(nextKeys[load], firstPiece + piece, K_TYPE, gainOf(kExponent));
        values = Eight(crossed(values[0]), crossed(values[1]));
        if (isOwnLoad(load, K_COUNT)) stageEight(KEYS_AT + index / CHUNK_PIECES * PITCH + 2 * piece, values);
    }
}

void stageValues() {
    EACH_LOAD(V_COUNT) {
        uint index = pieceAt(load, V_COUNT);
        Eight values = widenKv(nextValues[load], tile.column / 8 + index % V_PIECES, V_TYPE, gainOf(vExponent));
        if (isOwnLoad(load, V_COUNT)) stageEight(VALUES_AT + 2 * index, values);
    }
}

void scoreRow(uint i, uint four) {
    vec4 query = staged[rowOf(i) * PITCH + four];
    EACH_OF_8(j, PART_KEYS, scores[i * PART_KEYS + j] = addProducts(query, operands[j], scores[i * PART_KEYS + j]))
}

void scoreFour(uint four) {
    EACH_OF_8(j, PART_KEYS, operands[j] = crossed(staged[KEYS_AT + keyOf(j) * PITCH + four]))
    EACH_OF_8(i, PART_ROWS, scoreRow(i, four))
}

void findScores(uint tileKey) {
    UNROLL for (uint i = 0; i < PART_ROWS * PART_KEYS; i++) scores[i] = 0;
    [[dont_unroll]] for (uint piece = 0; piece < D / 8; piece += CHUNK_PIECES) {
        if (!FETCHES_AHEAD) fetchQueriesAndKeys(tileKey, piece);
        barrier();
        stageQueriesAndKeys(piece);
        bool isLast = piece + CHUNK_PIECES >= D / 8;
        if (FETCHES_AHEAD) fetchQueriesAndKeys(isLast ? tileKey + TILE_KEYS : tileKey, isLast ? 0 : piece + CHUNK_PIECES);
        barrier();
        ROLLED for (uint four = 0; four < CHUNK_D / 4; four += UNROLLED) { EACH_OF_8(u, UNROLLED, scoreFour(four + u)) }
    }
    UNROLL for (uint i = 0; i < PART_ROWS * PART_KEYS; i++)
        scores[i] *= scoreScale(exponentOfRow(rowOf(i / PART_KEYS)));
}

void adjustRow(uint i, uint tileKey) {
    Query query = queryOf(rowOf(i));
    EACH_OF_8(j, PART_KEYS,
              scores[i * PART_KEYS + j] = adjustScore(scores[i * PART_KEYS + j], query, tileKey + keyOf(j)))
}

void sharePart(uint i, float value) {
    staged[PARTS_AT + rowOf(i) * ROW_THREADS / 4 + rowThread / 4][rowThread % 4] = value;
}

void shareTop(uint i) {
    float top = LOWEST;
    EACH_OF_8(j, PART_KEYS, top = max(top, scores[i * PART_KEYS + j]))
    sharePart(i, top);
}

void weighRow(uint i, float valueShrink) {
    vec4 tops = vec4(LOWEST);
    UNROLL for (uint four = 0; four < ROW_THREADS / 4; four++)
        tops = max(tops, staged[PARTS_AT + rowOf(i) * ROW_THREADS / 4 + four]);
    float shrink = raiseTop(softmaxes[i], max(max(tops.x, tops.y), max(tops.z, tops.w)), 1) * valueShrink;
    EACH_OF_4(c, PART_FOURS, sums[i * PART_FOURS + c] *= shrink)
    EACH_OF_8(j, PART_KEYS, float weight = weightOf(scores[i * PART_KEYS + j], softmaxes[i].top);
              softmaxes[i].sum += weight; staged[rowOf(i) * WEIGHT_PITCH + keyOf(j) / 4][keyOf(j) % 4] = weight)
}

void loadValueRow(uint key, uint e) {
    EACH_OF_4(c, PART_FOURS,
              valueRows[4 * c + e] = staged[VALUES_AT + (key + e) * V_PITCH + min(fourOf(c), V_PITCH - 1)])
}

vec4 addWeighted(vec4 sum, vec4 weights, uint c) {
    sum = fma(weights.yyyy, valueRows[4 * c + 1], fma(weights.xxxx, valueRows[4 * c], sum));
    return fma(weights.wwww, valueRows[4 * c + 3], fma(weights.zzzz, valueRows[4 * c + 2], sum));
}

void sumRow(uint i, uint key) {
    vec4 weights = staged[rowOf(i) * WEIGHT_PITCH + key / 4];
    EACH_OF_4(c, PART_FOURS, sums[i * PART_FOURS + c] = addWeighted(sums[i * PART_FOURS + c], weights, c))
}

void sumFourKeys(uint chunk, uint key) {
    EACH_OF_4(e, 4, loadValueRow(key, e))
    EACH_OF_8(i, PART_ROWS, sumRow(i, chunk + key))
}

void addValues(uint tileKey) {
    [[dont_unroll]] for (uint chunk = 0; chunk < TILE_KEYS; chunk += CHUNK_KEYS) {
        if (!FETCHES_AHEAD) fetchValues(tileKey + chunk);
        barrier();
        stageValues();
        if (FETCHES_AHEAD) fetchValues(tileKey + chunk + CHUNK_KEYS);
        barrier();
        ROLLED for (uint key = 0; key < CHUNK_KEYS; key += 4 * SUMMING_TURNS) {
            EACH_OF_4(u, SUMMING_TURNS, sumFourKeys(chunk, key + 4 * u))
        }
    }
}

float sumOfParts(uint i) {
    vec4 parts = vec4(0);
    UNROLL for (uint four = 0; four < ROW_THREADS / 4; four++)
        parts += staged[PARTS_AT + rowOf(i) * ROW_THREADS / 4 + four];
    return dot(parts, vec4(1));
}

void shareSize(uint i) {
    vec4 sizes = vec4(0);
    EACH_OF_4(c, PART_FOURS, sizes += abs(sums[i * PART_FOURS + c]))
    sharePart(i, dot(sizes, vec4(1)));
}

void endRow(uint i) {
    RowEnd end = finishOrDefer(rowOf(i), 0, softmaxes[i], sumOfParts(i), exponentOfRow(rowOf(i)), rowThread == 0);
    EACH_OF_4(c, PART_FOURS, vec4 values = sums[i * PART_FOURS + c];
              storeSums(end, 4 * fourOf(c), values.xy);
              storeSums(end, 4 * fourOf(c) + 2, values.zw))
}

void main() {
    if (!findTile(groupIndex())) return;
    loadIq4Table();
    if (gl_LocalInvocationIndex < TILE_ROWS) {
        queryRows[gl_LocalInvocationIndex] = queryAddress(gl_LocalInvocationIndex);
        qExponents[gl_LocalInvocationIndex] = queryExponent(gl_LocalInvocationIndex);
    }
    rowGroup = placeInGrid(ROW_THREADS).x;
    rowThread = placeInGrid(ROW_THREADS).y;
    UNROLL for (uint i = 0; i < PART_ROWS * PART_FOURS; i++) sums[i] = vec4(0);
    UNROLL for (uint i = 0; i < PART_ROWS; i++) softmaxes[i] = NO_KEYS;

    barrier();
    fetchFirstChunks();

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
    EACH_OF_8(i, PART_ROWS, softmaxes[i].sum = sumOfParts(i))
    barrier();
    EACH_OF_8(i, PART_ROWS, shareSize(i))
    barrier();
#ifdef FOR_AMD_OR_INTEL
    // Anew, so that if the rows' ends must spill registers, they are not the main loop's.
    findTile(groupIndex() + HIDDEN_ZERO);
#endif
    EACH_OF_8(i, PART_ROWS, endRow(i))
    redoDeferredRows();
}
