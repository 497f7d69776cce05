#version 460
// FlashAttention-2 on the coopmat path, where the lanes' layout is known (lib/fragments.glsl). Queries, scores and
// sums never leave the registers: four lanes share a row, and its softmax needs only two shuffles.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"

layout(constant_id = 1) const uint LANE_ROWS = 2;  // 1, 2 or 4: a subgroup has eight times as many
layout(constant_id = 2) const uint PART_KEYS = 32;  // for one subgroup; up to 64
layout(constant_id = 3) const uint SLICES = 1;  // subgroups that share rows, and take turns along the keys

const uint FRAGMENTS = (LANE_ROWS + 1) / 2, ROW_PARTS = THREADS / 32 / SLICES;
const uint TILE_ROWS = 8 * LANE_ROWS * ROW_PARTS, TILE_KEYS = PART_KEYS * SLICES;

#define STAGED_TILES
#include "attention/tile.glsl"
#include "attention/half_tiles.glsl"
#include "lib/fragments.glsl"

const uint D_STEPS = K_PIECES / 2, KEY_EIGHTS = PART_KEYS / 8;

uint quad, firstLaneRow, slice;
uvec4 queries[D_STEPS * FRAGMENTS];  // as words: an array of matrices this long would leave the registers
FragmentA operands[FRAGMENTS];  // queries, and then weights
FragmentSums products[FRAGMENTS * KEY_EIGHTS], sums[FRAGMENTS * V_PIECES];
vec2 scores[LANE_ROWS * KEY_EIGHTS];
Softmax softmaxes[LANE_ROWS];  // each lane sums its own weights, until the end
uint qExponents[LANE_ROWS];
float shrinks[LANE_ROWS];

uint laneRow(uint r) { return firstLaneRow + 8 * r; }

float quadMax(float value) {
    value = max(value, subgroupShuffleXor(value, 1));
    return max(value, subgroupShuffleXor(value, 2));
}

// This lane's two elements of one piece of a query.
vec2 queryPair(uint r, uint piece) {
    if (piece >= D / 8) return vec2(0);
    Address row = queryAddress(laneRow(r));
    if (Q_TYPE == F32) return uintBitsToFloat(Words2(row).at[4 * piece + quad]);
    return widenTwo(Words(row).at[4 * piece + quad], Q_TYPE);
}

void startRow(uint r) {
    vec2 peaks = vec2(0);
    UNROLL for (uint piece = 0; Q_TYPE != F16 && piece < D / 8; piece++) peaks = max(peaks, abs(queryPair(r, piece)));
    qExponents[r] = Q_TYPE == F16 ? UNSCALED : exponentOf(quadMax(max(peaks.x, peaks.y)));
    softmaxes[r] = NO_KEYS;
}

uvec2 queryWords(uint r, uint step) {
    if (r >= LANE_ROWS) return uvec2(0);
    float gain = gainOf(qExponents[r]);
    return uvec2(packHalf2x16(queryPair(r, 2 * step) * gain), packHalf2x16(queryPair(r, 2 * step + 1) * gain));
}

void keepQueries(uint step, uint f) {
    queries[step * FRAGMENTS + f] = uvec4(queryWords(2 * f, step), queryWords(2 * f + 1, step));
}

FragmentSums noSums() { return FragmentSums(0); }

void startFragment(uint f) {
    EACH_OF_16(step, D_STEPS, keepQueries(step, f))
    EACH_OF_32(piece, V_PIECES, sums[f * V_PIECES + piece] = noSums())
}

void multiplyKeys(uint step, uint eight) {
    FragmentB keys;
    LOAD_B(keys, kvTile, (slice * PART_KEYS + 8 * eight) * K_PITCH + 2 * step, K_PITCH, ALONG_K);
    EACH_OF_2(f, FRAGMENTS, uint at = f * KEY_EIGHTS + eight;
              products[at] = multiplyAdd(operands[f], keys, step == 0 ? noSums() : products[at]))
}

void multiplyStep(uint step) {
    EACH_OF_2(f, FRAGMENTS, operands[f] = fragmentA(queries[step * FRAGMENTS + f].xy, queries[step * FRAGMENTS + f].zw))
    EACH_OF_8(eight, KEY_EIGHTS, multiplyKeys(step, eight))
}

void scaleRow(uint r) {
    float scale = scoreScale(qExponents[r]);
    EACH_OF_8(eight, KEY_EIGHTS, vec4 four = sumsOf(products[r / 2 * KEY_EIGHTS + eight]);
              scores[r * KEY_EIGHTS + eight] = (r % 2 == 0 ? four.xy : four.zw) * scale)
}

vec2 adjustTwo(vec2 two, Query query, uint key) {
    return vec2(adjustScore(two.x, query, key), adjustScore(two.y, query, key + 1));
}

void adjustRow(uint r, uint firstKey) {
    Query query = queryOf(laneRow(r));
    EACH_OF_8(eight, KEY_EIGHTS,
              scores[r * KEY_EIGHTS + eight] =
                  adjustTwo(scores[r * KEY_EIGHTS + eight], query, firstKey + 8 * eight + 2 * quad))
}

void weighTwo(uint r, uint at) {
    scores[at] = vec2(weightOf(scores[at].x, softmaxes[r].top), weightOf(scores[at].y, softmaxes[r].top));
    softmaxes[r].sum += scores[at].x + scores[at].y;
}

// Turns the row's scores into weights, in place.
void weighRow(uint r, float valueShrink) {
    vec2 tops = vec2(LOWEST);
    EACH_OF_8(eight, KEY_EIGHTS, tops = max(tops, scores[r * KEY_EIGHTS + eight]))
    shrinks[r] = raiseTop(softmaxes[r], quadMax(max(tops.x, tops.y))) * valueShrink;
    EACH_OF_8(eight, KEY_EIGHTS, weighTwo(r, r * KEY_EIGHTS + eight))
}

// With one row to a lane, the fragment's lower half is unused, and need not be kept in registers.
FragmentSums shrunk(FragmentSums fragment, uint f) {
    vec4 values = sumsOf(fragment);
    return fragmentSums(vec4(values.xy * shrinks[2 * f],
                             LANE_ROWS > 1 ? values.zw * shrinks[(2 * f + 1) % LANE_ROWS] : vec2(0)));
}

// Always, even by a factor of one: a branch around it costs more in register copies than it saves.
void shrinkFragment(uint f) {
    EACH_OF_32(piece, V_PIECES, sums[f * V_PIECES + piece] = shrunk(sums[f * V_PIECES + piece], f))
}

uvec2 weightWords(uint r, uint sixteen) {
    if (r >= LANE_ROWS) return uvec2(0);
    uint at = r * KEY_EIGHTS + 2 * sixteen;
    return uvec2(packHalf2x16(scores[at]), packHalf2x16(scores[at + 1]));
}

void multiplyValues(uint sixteen, uint piece) {
    FragmentB values;
    LOAD_B(values, kvTile, VALUES_AT + (slice * PART_KEYS + 16 * sixteen) * V_PITCH + piece, V_PITCH, ACROSS_K);
    EACH_OF_2(f, FRAGMENTS, sums[f * V_PIECES + piece] = multiplyAdd(operands[f], values, sums[f * V_PIECES + piece]))
}

void addSixteenKeys(uint sixteen) {
    EACH_OF_2(f, FRAGMENTS, operands[f] = fragmentA(weightWords(2 * f, sixteen), weightWords(2 * f + 1, sixteen)))
    EACH_OF_32(piece, V_PIECES, multiplyValues(sixteen, piece))
}

void endRow(uint r) {
    softmaxes[r].sum += subgroupShuffleXor(softmaxes[r].sum, 1);
    softmaxes[r].sum += subgroupShuffleXor(softmaxes[r].sum, 2);
    RowEnd end = finishRow(laneRow(r), slice, softmaxes[r], quad == 0);
    EACH_OF_32(piece, V_PIECES, vec4 four = sumsOf(sums[r / 2 * V_PIECES + piece]);
               storeTwo(end, laneRow(r), 8 * piece + 2 * quad, finalValues(r % 2 == 0 ? four.xy : four.zw, end)))
}

void main() {
    if (!findTile()) return;
    fetchFirstTiles();
    loadIq4Table();
    quad = gl_SubgroupInvocationID % 4;
    firstLaneRow = gl_SubgroupID % ROW_PARTS * 8 * LANE_ROWS + gl_SubgroupInvocationID / 4;
    slice = SLICES > 1 ? gl_SubgroupID / ROW_PARTS : 0;
    EACH_OF_4(r, LANE_ROWS, startRow(r))
    EACH_OF_2(f, FRAGMENTS, startFragment(f))

    [[dont_unroll]] for (uint tileKey = tile.keyFirst; tileKey < tile.keyEnd; tileKey += TILE_KEYS) {
        float valueShrink = readyKeys(tileKey);
        EACH_OF_16(step, D_STEPS, multiplyStep(step))
        readyValues(tileKey);
        EACH_OF_4(r, LANE_ROWS, scaleRow(r))
        if (needsAdjusting(tileKey, TILE_KEYS)) { EACH_OF_4(r, LANE_ROWS, adjustRow(r, tileKey + slice * PART_KEYS)) }
        EACH_OF_4(r, LANE_ROWS, weighRow(r, valueShrink))
        EACH_OF_2(f, FRAGMENTS, shrinkFragment(f))
        EACH_OF_4(sixteen, PART_KEYS / 16, addSixteenKeys(sixteen))
    }
    EACH_OF_4(r, LANE_ROWS, endRow(r))
}
