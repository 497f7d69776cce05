#version 460
// FlashAttention-2 on the coopmat path, where the lane order is known (lanes/lanes.glsl). Queries, and then weights,
// are the operand `own`. They, the scores and the sums never leave the registers: the few lanes that share a row
// find its softmax by shuffles.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"
#include "lanes/lanes.glsl"

layout(constant_id = 1) const uint LANE_ROWS = 2;   // 1, 2 or 4, in at most two fragments
layout(constant_id = 2) const uint PART_KEYS = 32;  // for one subgroup; up to 16 for each of a row's lanes
layout(constant_id = 3) const uint SLICES = 1;      // subgroups that share rows, and take turns along the keys
// Subgroups that share rows and keys. Each holds a part of a wide head's queries and sums, and they add up their scores.
layout(constant_id = 4) const uint HEAD_PARTS = 1;  // more than one needs ONE_BUFFER, for its barrier

const uint FRAGMENTS = (LANE_ROWS + FRAGMENT_ROWS - 1) / FRAGMENT_ROWS, ROW_PARTS = THREADS / LANES / SLICES / HEAD_PARTS;
const uint TILE_ROWS = ROW_SPAN * LANE_ROWS * ROW_PARTS, TILE_KEYS = PART_KEYS * SLICES;

// What suits AMD's and Intel's GPUs. They load a matrix across k one element at a time, so the values are turned as
// they are staged. Intel's have half the registers, so a wide head has many parts, which must not repeat much work.
#ifdef OWNS_B
#define TURNS_VALUES !V_IN_K
const bool SHRINKS_LATE = true, PARTS_TAKE_TURNS = HEAD_PARTS > 1;
#else
const bool SHRINKS_LATE = false, PARTS_TAKE_TURNS = false;
#endif

#define SHARED_TILES
#define VALUE_ROW(key) \
    (VALUE_ROW_TABLE == 0x3210 ? (key) : (key) - (key) % DEPTH + MOVE_BITS((key) % DEPTH, VALUE_ROW_TABLE))
#include "attention/tile.glsl"
#include "attention/half_tiles.glsl"

const uint D_STEPS = K_PIECES * 8 / DEPTH / HEAD_PARTS, KEY_FRAGMENTS = PART_KEYS / OTHER_HEIGHT,
           V_FRAGMENTS = V_PART / OTHER_HEIGHT / HEAD_PARTS;
// Scores are kept in pairs: so many of one row in a lane's fragment, in its part of the keys, and in DEPTH keys.
const uint FRAGMENT_PAIRS = ROW_SUMS / 2, ROW_PAIRS = KEY_FRAGMENTS * FRAGMENT_PAIRS,
           DEPTH_PAIRS = DEPTH / ROW_LANES / 2;
const uint QUERY_FOURS = LANE_DEPTH / 4;

shared vec2 partScores[HEAD_PARTS > 1 ? THREADS * LANE_ROWS * ROW_PAIRS : 1];

uint firstLaneRow, slice, headPart;
// As words, two of high parts and two of low ones: an array of matrices this long would leave the registers.
uvec4 queries[D_STEPS * LANE_ROWS * QUERY_FOURS];
Own operands[FRAGMENTS], lowQueries[FRAGMENTS];  // the operands are queries, and then weights
Sums products[FRAGMENTS * KEY_FRAGMENTS], sums[FRAGMENTS * V_FRAGMENTS];
vec2 scores[LANE_ROWS * ROW_PAIRS];
Softmax softmaxes[LANE_ROWS];  // each lane sums its own weights, until the end
uint qExponents[LANE_ROWS];
float shrinks[LANE_ROWS];

const Sixteen NO_WORDS = Sixteen(uvec4(0), uvec4(0));

uint laneRow(uint r) { return firstLaneRow + ROW_SPAN * r; }

float rowMax(float value) {
    UNROLL for (uint bit = 1; bit < ROW_LANES; bit *= 2)
        value = max(value, subgroupShuffleXor(value, bit * PART_STRIDE));
    return value;
}

float rowSum(float value) {
    UNROLL for (uint bit = 1; bit < ROW_LANES; bit *= 2) value += subgroupShuffleXor(value, bit * PART_STRIDE);
    return value;
}

// Where this lane, in the subgroup with another part of the head, keeps a pair.
uint partSlot(uint part, uint pair) {
    return ((gl_SubgroupID - headPart + part) * LANE_ROWS * ROW_PAIRS + pair) * LANES + gl_SubgroupInvocationID;
}

// Every part gets the same bits, so that they agree on each softmax.
vec2 sumOverParts(uint pair) {
    vec2 total = vec2(0);
    UNROLL for (uint part = 0; part < HEAD_PARTS; part++) total += partScores[partSlot(part, pair)];
    return total;
}

// Pair `i` of the lane's sums of row `r`, in a fragment that holds that row.
vec2 pairOf(Sums fragment, uint r, uint i) {
    uint at = r % FRAGMENT_ROWS * FRAGMENT_PAIRS + i;
    vec4 four = valuesOf(fragment)[at / 2];
    return at % 2 == 0 ? four.xy : four.zw;
}

// Word `i` of the lane's elements of a query, in one step along it.
vec2 queryPair(uint r, uint step, uint i) {
    uint column = step * DEPTH + depthOf(2 * i);
    if (D % 16 != 0 && column >= D) return vec2(0);
    Address row = queryAddress(laneRow(r));
    if (Q_TYPE == F32) return uintBitsToFloat(Words2(row).at[column / 2]);
    return widenTwo(Words(row).at[column / 2], Q_TYPE);
}

// High and low.
uvec2 queryParts(uint r, uint step, uint i) {
    vec2 pair = queryPair(r, headPart * D_STEPS + step, i);
    float gain = gainOf(qExponents[r]);
    pair = vec2(amplified(pair.x, gain), amplified(pair.y, gain));
    uint high = packHalf2x16(pair);
    return uvec2(high, Q_SPLIT ? lowPart(pair, high) : 0);
}

void keepQuery(uint r, uint step) {
    UNROLL for (uint i = 0; i < QUERY_FOURS; i++)
        queries[(step * LANE_ROWS + r) * QUERY_FOURS + i] =
            uvec4(queryParts(r, step, 2 * i), queryParts(r, step, 2 * i + 1)).xzyw;
}

void startRow(uint r) {
    vec2 peaks = vec2(0);
    UNROLL for (uint i = 0; Q_TYPE != F16 && i < HEAD_PARTS * D_STEPS * ROW_WORDS; i++)
        peaks = max(peaks, abs(queryPair(r, i / ROW_WORDS, i % ROW_WORDS)));
    qExponents[r] = Q_TYPE == F16 ? UNSCALED : exponentOf(rowMax(max(peaks.x, peaks.y)));
    softmaxes[r] = NO_KEYS;
    EACH_OF_16(step, D_STEPS, keepQuery(r, step))
}

void startFragment(uint f) {
    Sums zeros = noSums();
#ifdef OWNS_B
    // Mesa takes apart a matrix that enters a loop as a constant, and then copies it at every turn.
    zeros = multiplyAdd(ownFragment(NO_WORDS, NO_WORDS), otherFragment(NO_WORDS), zeros);
#endif
    EACH_OF_32(j, V_FRAGMENTS, sums[f * V_FRAGMENTS + j] = zeros)
}

uvec2 queryFour(uint at, bool isLow) { return isLow ? queries[at].zw : queries[at].xy; }

Sixteen queryWords(uint r, uint step, bool isLow) {
    if (r >= LANE_ROWS) return NO_WORDS;
    uint first = (step * LANE_ROWS + r) * QUERY_FOURS;
    return Sixteen(uvec4(queryFour(first, isLow), queryFour(first + 1 % QUERY_FOURS, isLow)),
                   uvec4(queryFour(first + 2 % QUERY_FOURS, isLow), queryFour(first + 3 % QUERY_FOURS, isLow)));
}

Own queryFragment(uint f, uint step, bool isLow) {
    uint r = f * FRAGMENT_ROWS;
    return ownFragment(queryWords(r, step, isLow), queryWords(r + FRAGMENT_ROWS - 1, step, isLow));
}

void multiplyKeys(uint step, uint j) {
    Other keys;
    uint first = (slice * PART_KEYS + OTHER_HEIGHT * j) * K_PITCH + (headPart * D_STEPS + step) * (DEPTH / 8);
    LOAD_OTHER(keys, kvTile, first, K_PITCH, ALONG_K);
    EACH_OF_2(f, FRAGMENTS, uint at = f * KEY_FRAGMENTS + j;
              products[at] = multiplyAdd(operands[f], keys, step == 0 ? noSums() : products[at]);
              if (Q_SPLIT) products[at] = multiplyAdd(lowQueries[f], keys, products[at]))
    if (!K_SPLIT) return;
    LOAD_OTHER(keys, kvTile, first + K_PIECES, K_PITCH, ALONG_K);
    EACH_OF_2(f, FRAGMENTS, uint at = f * KEY_FRAGMENTS + j;
              products[at] = multiplyAdd(operands[f], keys, products[at]))
}

void multiplyStep(uint step) {
    EACH_OF_2(f, FRAGMENTS, operands[f] = queryFragment(f, step, false);
              if (Q_SPLIT) lowQueries[f] = queryFragment(f, step, true))
    EACH_OF_8(j, KEY_FRAGMENTS, multiplyKeys(step, j))
}

void scaleRow(uint r) {
    float scale = scoreScale(qExponents[r]);
    EACH_OF_8(i, ROW_PAIRS, uint at = r / FRAGMENT_ROWS * KEY_FRAGMENTS + i / FRAGMENT_PAIRS;
              scores[r * ROW_PAIRS + i] = pairOf(products[at], r, i % FRAGMENT_PAIRS) * scale)
}

void shareRow(uint r) {
    scaleRow(r);
    EACH_OF_8(i, ROW_PAIRS, partScores[partSlot(headPart, r * ROW_PAIRS + i)] = scores[r * ROW_PAIRS + i])
}

void gatherRow(uint r) { EACH_OF_8(i, ROW_PAIRS, scores[r * ROW_PAIRS + i] = sumOverParts(r * ROW_PAIRS + i)) }

vec2 adjustPair(vec2 pair, Query query, uint firstKey, uint i) {
    uint key = firstKey + i / FRAGMENT_PAIRS * OTHER_HEIGHT, s = i % FRAGMENT_PAIRS * 2;
    return vec2(adjustScore(pair.x, query, key + otherRowOf(s)), adjustScore(pair.y, query, key + otherRowOf(s + 1)));
}

void adjustRow(uint r, uint firstKey) {
    Query query = queryOf(laneRow(r));
    EACH_OF_8(i, ROW_PAIRS, scores[r * ROW_PAIRS + i] = adjustPair(scores[r * ROW_PAIRS + i], query, firstKey, i))
}

// Each part adds up and adjusts some of a row's pairs, and leaves them in the first part's slots.
void settleRow(uint r, uint firstKey) {
    [[dont_unroll]] for (uint i = headPart; i < ROW_PAIRS; i += HEAD_PARTS) {
        vec2 pair = sumOverParts(r * ROW_PAIRS + i);
        if (needsAdjusting(firstKey, TILE_KEYS)) pair = adjustPair(pair, queryOf(laneRow(r)), firstKey, i);
        partScores[partSlot(0, r * ROW_PAIRS + i)] = pair;
    }
}

// Turns the products into the scores of the softmax, and readies the values.
void finishScores(uint tileKey) {
    if (HEAD_PARTS > 1) { EACH_OF_4(r, LANE_ROWS, shareRow(r)) }
    if (PARTS_TAKE_TURNS) {
        barrier();
        EACH_OF_4(r, LANE_ROWS, settleRow(r, tileKey))
        advanceValues(tileKey);
        barrier();
        UNROLL for (uint i = 0; i < LANE_ROWS * ROW_PAIRS; i++) scores[i] = partScores[partSlot(0, i)];
        return;
    }
    readyValues(tileKey);
    EACH_OF_4(r, LANE_ROWS, if (HEAD_PARTS > 1) gatherRow(r); else scaleRow(r))
    if (needsAdjusting(tileKey, TILE_KEYS)) { EACH_OF_4(r, LANE_ROWS, adjustRow(r, tileKey + slice * PART_KEYS)) }
}

void weighPair(uint r, uint at) {
    float top = softmaxes[r].top;
    scores[at] = vec2(weightOf(scores[at].x, top, scoreUnit()), weightOf(scores[at].y, top, scoreUnit()));
    softmaxes[r].sum += scores[at].x + scores[at].y;
}

// Turns the row's scores into weights, in place.
void weighRow(uint r, float valueShrink) {
    vec2 tops = vec2(LOWEST);
    EACH_OF_8(i, ROW_PAIRS, tops = max(tops, scores[r * ROW_PAIRS + i]))
    shrinks[r] = raiseTop(softmaxes[r], rowMax(max(tops.x, tops.y)), scoreUnit()) * valueShrink;
    EACH_OF_8(i, ROW_PAIRS, weighPair(r, r * ROW_PAIRS + i))
}

// A fragment's rows past LANE_ROWS are unused, and need not be kept in registers.
Sums shrunk(Sums fragment, uint f) {
    Eight values = valuesOf(fragment);
    UNROLL for (uint n = 0; n < SUM_LENGTH; n++) {
        uint r = f * FRAGMENT_ROWS + n / ROW_SUMS;
        values[n / 4][n % 4] = r < LANE_ROWS ? values[n / 4][n % 4] * shrinks[r % LANE_ROWS] : 0;
    }
    return sumsOf(values);
}

// Always, even by a factor of one: a branch around it costs more in register copies than it saves.
void shrinkFragment(uint f) {
    EACH_OF_32(j, V_FRAGMENTS, sums[f * V_FRAGMENTS + j] = shrunk(sums[f * V_FRAGMENTS + j], f))
}

// Where each lane of a row holds all of its k, they hand one another their weights.
uint weightWord(uint r, uint step, uint i) {
    if (i >= ROW_WORDS) return 0;
    uint word = packHalf2x16(scores[r * ROW_PAIRS + step * DEPTH_PAIRS + i % DEPTH_PAIRS]);
    if (K_LANES == ROW_LANES) return word;
    if (ROW_LANES == 2) {  // AMD makes this exchange without its shared memory
        uint twins = subgroupShuffleXor(word, PART_STRIDE);
        return rowPart() == i / DEPTH_PAIRS ? word : twins;
    }
    return subgroupShuffle(word, ownRow() * (ROWS_FIRST ? 1 : ROW_LANES) + i / DEPTH_PAIRS * PART_STRIDE);
}

Sixteen weightWords(uint r, uint step) {
    Sixteen words = NO_WORDS;
    UNROLL for (uint i = 0; r < LANE_ROWS && i < 4; i++) {
        words.front[i] = weightWord(r, step, i);
        words.back[i] = weightWord(r, step, 4 + i);
    }
    return words;
}

void multiplyValues(uint step, uint j) {
    Other values;
    uint key = slice * PART_KEYS + DEPTH * step, piece = (headPart * V_FRAGMENTS + j) * (OTHER_HEIGHT / 8);
    if (V_IN_K && V_PARTS > 1) piece += tile.column / 8;
    if (TURNS_VALUES) { LOAD_OTHER(values, kvTile, VALUES_AT + 8 * piece * V_PITCH + key / 8, V_PITCH, ALONG_K); }
    else { LOAD_OTHER(values, kvTile, VALUES_AT + key * V_PITCH + piece, V_PITCH, ACROSS_K); }
    // Intel's compiler would keep the sums twice over if they all shrank before the first product.
    if (SHRINKS_LATE && step == 0) {
        EACH_OF_2(f, FRAGMENTS, sums[f * V_FRAGMENTS + j] = shrunk(sums[f * V_FRAGMENTS + j], f))
    }
    EACH_OF_2(f, FRAGMENTS, sums[f * V_FRAGMENTS + j] = multiplyAdd(operands[f], values, sums[f * V_FRAGMENTS + j]))
}

void addValues(uint step) {
    EACH_OF_2(f, FRAGMENTS, uint r = f * FRAGMENT_ROWS;
              operands[f] = ownFragment(weightWords(r, step), weightWords(r + FRAGMENT_ROWS - 1, step)))
    EACH_OF_32(j, V_FRAGMENTS, multiplyValues(step, j))
}

void storeFragment(RowEnd end, uint r, uint j) {
    UNROLL for (uint i = 0; i < FRAGMENT_PAIRS; i++) {
        vec2 pair = pairOf(sums[r / FRAGMENT_ROWS * V_FRAGMENTS + j], r, i);
        uint column = OTHER_HEIGHT * (headPart * V_FRAGMENTS + j) + otherRowOf(2 * i), step = MOVE_BITS(1u, OTHER_ROW_TABLE);
        if (step == 1) storeSums(end, column, pair);
        else UNROLL for (uint e = 0; e < 2; e++) storeSum(end, column + e * step, pair[e]);
    }
}

vec2 sizesInFragment(uint r, uint j) {
    vec2 sizes = vec2(0);
    UNROLL for (uint i = 0; i < FRAGMENT_PAIRS; i++)
        sizes += abs(pairOf(sums[r / FRAGMENT_ROWS * V_FRAGMENTS + j], r, i));
    return sizes;
}

void endRow(uint r) {
    vec2 sizes = vec2(0);
    EACH_OF_32(j, V_FRAGMENTS, sizes += sizesInFragment(r, j))
    if (HEAD_PARTS > 1) {
        barrier();
        partScores[partSlot(headPart, 0)] = sizes;
        barrier();
        sizes = sumOverParts(0);
    }
    Softmax softmax = Softmax(softmaxes[r].top, rowSum(softmaxes[r].sum));
    bool isWriter = rowPart() == 0 && headPart == 0;
    RowEnd end = finishOrDefer(laneRow(r), slice, softmax, rowSum(sizes.x + sizes.y), qExponents[r], isWriter);
    EACH_OF_32(j, V_FRAGMENTS, storeFragment(end, r, j))
}

void main() {
    if (!findTile(groupIndex())) return;
    fetchFirstTiles();
    loadIq4Table();
    headPart = gl_SubgroupID % HEAD_PARTS;
    firstLaneRow = gl_SubgroupID / HEAD_PARTS % ROW_PARTS * ROW_SPAN * LANE_ROWS + ownRow();
    slice = SLICES > 1 ? gl_SubgroupID / HEAD_PARTS / ROW_PARTS : 0;
    EACH_OF_4(r, LANE_ROWS, startRow(r))
    EACH_OF_2(f, FRAGMENTS, startFragment(f))

    [[dont_unroll]] for (uint tileKey = tile.keyFirst; tileKey < tile.keyEnd; tileKey += TILE_KEYS) {
        float valueShrink = readyKeys(tileKey);
        EACH_OF_16(step, D_STEPS, multiplyStep(step))
        finishScores(tileKey);
        EACH_OF_4(r, LANE_ROWS, weighRow(r, valueShrink))
        if (!SHRINKS_LATE) { EACH_OF_2(f, FRAGMENTS, shrinkFragment(f)) }
        EACH_OF_4(step, PART_KEYS / DEPTH, addValues(step))
    }
    EACH_OF_4(r, LANE_ROWS, endRow(r))
    redoDeferredRows();
}
