#version 460
// One new token of each sequence, in one dispatch: turn q and k, append k and v to a float16 cache, and attend.
// A workgroup has HEADS query heads and a share of the keys. Eight lanes take a key, in float32. Of the workgroups that
// share a head, the last to finish merges their parts, in a fixed order.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "attention/softmax.glsl"

layout(constant_id = 1) const uint D = 128;  // a multiple of 8
layout(constant_id = 2) const uint GROUP = 1;
layout(constant_id = 3) const uint HEADS = 1;  // divides GROUP
layout(constant_id = 4) const uint KEYS_IN_FLIGHT = 4;
layout(constant_id = 5) const uint Q_TYPE = F16;
layout(constant_id = 6) const uint K_TYPE = F16;  // of the new ones
layout(constant_id = 7) const uint V_TYPE = F16;
layout(constant_id = 8) const uint RESULT_TYPE = F16;
layout(constant_id = 9) const bool ROTATES = false;
// Along batch and head, in elements. They are constants because the push constants are full.
layout(constant_id = 10) const uint Q_BATCH_STRIDE = 0;
layout(constant_id = 11) const uint Q_HEAD_STRIDE = 0;
layout(constant_id = 12) const uint K_BATCH_STRIDE = 0;
layout(constant_id = 13) const uint K_HEAD_STRIDE = 0;
layout(constant_id = 14) const uint V_BATCH_STRIDE = 0;
layout(constant_id = 15) const uint V_HEAD_STRIDE = 0;
layout(constant_id = 16) const uint RESULT_BATCH_STRIDE = 0;
layout(constant_id = 17) const uint RESULT_HEAD_STRIDE = 0;

layout(push_constant) uniform Arguments {
    Address q, k, v, result, kCache, vCache, lengths, overflowed, factors, table;
    Address parts;     // [batches, heads, splits, D + 2]: a mean of values, its top score, and its sum of weights
    Address arrivals;  // zeros, and so again afterwards: one for each sequence, and one for each HEADS of its heads
    uint batches, heads, capacity, splits, tokens, pairs;  // `tokens` is 1
    float scale;
} p;

layout(buffer_reference, buffer_reference_align = 4) coherent buffer Counters { uint at[]; };
layout(buffer_reference, buffer_reference_align = 4) coherent buffer Parts { float at[]; };

#include "attention/kv_lengths.glsl"
#include "lib/rotation.glsl"

const uint KEY_LANES = 8, TEAMS = THREADS / KEY_LANES, TURN_KEYS = TEAMS * KEYS_IN_FLIGHT;
const uint PIECES = D / 8, LANE_PIECES = (PIECES + KEY_LANES - 1) / KEY_LANES;
const uint NEW_VALUE = HEADS + 1, NEW_KEY = NEW_VALUE - 1;  // rows of `fresh`, after the queries

shared vec4 fresh[(HEADS + 2) * D / 4], teamSums[TEAMS * D / 4];
shared float teamTops[HEADS * TEAMS], teamWeights[TEAMS];
shared bool isLast;

uint batch, firstHead, split, team, lane, cacheRow;
uvec4 keys[KEYS_IN_FLIGHT * LANE_PIECES], values[KEYS_IN_FLIGHT * LANE_PIECES];
Eight queries[HEADS * LANE_PIECES], sums[HEADS * LANE_PIECES];
Softmax softmaxes[HEADS];

uint pieceOf(uint i) { return min(lane + i * KEY_LANES, PIECES - 1); }
bool hasPiece(uint i) { return PIECES % KEY_LANES == 0 || lane + i * KEY_LANES < PIECES; }
Eight widenHalfEight(uvec4 words) { return widenEight(DensePiece(words, words), F16); }

Eight freshPiece(uint row, uint i) {
    return Eight(fresh[(row * PIECES + pieceOf(i)) * 2], fresh[(row * PIECES + pieceOf(i)) * 2 + 1]);
}

uvec4 exactHalves(Eight values) {
    return uvec4(narrowTwo(values[0].xy, F16), narrowTwo(values[0].zw, F16),
                 narrowTwo(values[1].xy, F16), narrowTwo(values[1].zw, F16));
}

void fetchKeys(uint firstKey, uint end) {
    UNROLL for (uint n = 0; n < KEYS_IN_FLIGHT * LANE_PIECES; n++) {
        uint row = cacheRow + min(firstKey + n / LANE_PIECES * TEAMS + team, max(end, 1) - 1);
        keys[n] = Words4(rowAddress(p.kCache, row, D, F16)).at[pieceOf(n % LANE_PIECES)];
        values[n] = Words4(rowAddress(p.vCache, row, D, F16)).at[pieceOf(n % LANE_PIECES)];
    }
}

vec2 newPair(Address array, uvec2 strides, uint head, uvec2 columns, uint type) {
    Address row = rowAddress(rowAddress(array, batch, strides.x, type), head, strides.y, type);
    return vec2(loadOne(row, columns.x, type), loadOne(row, columns.y, type));
}

// The new key and value are rounded as the cache holds them, out of the compiler's sight.
void takeNewPair(uint row, uint pair, uint filled) {
    uvec2 columns = HALVES ? uvec2(pair, pair + D / 2) : uvec2(2 * pair, 2 * pair + 1);
    uint kvHead = firstHead / GROUP;
    vec2 two = row < HEADS ? newPair(p.q, uvec2(Q_BATCH_STRIDE, Q_HEAD_STRIDE), firstHead + row, columns, Q_TYPE)
        : row == NEW_KEY ? newPair(p.k, uvec2(K_BATCH_STRIDE, K_HEAD_STRIDE), kvHead, columns, K_TYPE)
                         : newPair(p.v, uvec2(V_BATCH_STRIDE, V_HEAD_STRIDE), kvHead, columns, V_TYPE);
    if (ROTATES && row != NEW_VALUE) two = turned(two, pair, int(filled));
    two = row < HEADS ? two * p.scale : widenHalves(narrowTwo(two, F16) | HIDDEN_ZERO);
    bool appends = row >= HEADS && split == 0 && firstHead % GROUP == 0 && hasRoom(filled);
    UNROLL for (uint e = 0; e < 2; e++) {
        fresh[(row * D + columns[e]) / 4][columns[e] % 4] = two[e];
        Address cache = row == NEW_KEY ? p.kCache : p.vCache;
        if (appends) storeOne(rowAddress(cache, cacheRow + filled, D, F16), columns[e], F16, two[e]);
    }
}

float scoreOf(uint head, uint key) {
    float score = 0;
    UNROLL for (uint i = 0; i < LANE_PIECES; i++) {
        Eight q = queries[head * LANE_PIECES + i], k = widenHalfEight(keys[key * LANE_PIECES + i]);
        score += hasPiece(i) ? addProducts(q[0], k[0], dot(q[1], k[1])) : 0;
    }
    UNROLL for (uint bit = 1; bit < KEY_LANES; bit *= 2) score += subgroupShuffleXor(score, bit);
    return score;
}

// `count` of the fetched keys exist.
void addKeys(uint head, uint count) {
    float scores[KEYS_IN_FLIGHT], top = LOWEST;
    UNROLL for (uint n = 0; n < KEYS_IN_FLIGHT; n++) {
        scores[n] = scoreOf(head, n);
        top = n < count ? max(top, scores[n]) : top;
    }
    float shrink = raiseTop(softmaxes[head], top, 1);
    UNROLL for (uint i = 0; i < LANE_PIECES; i++) sums[head * LANE_PIECES + i] *= shrink;
    UNROLL for (uint n = 0; n < KEYS_IN_FLIGHT; n++) {
        float weight = n < count ? weightOf(scores[n], softmaxes[head].top) : 0;
        softmaxes[head].sum += weight;
        UNROLL for (uint i = 0; i < LANE_PIECES; i++)
            sums[head * LANE_PIECES + i] += weight * widenHalfEight(values[n * LANE_PIECES + i]);
    }
}

// The new token takes its place among the fetched keys. Slots after it may hold anything, even NaN.
uint settleKeys(uint firstKey, uint filled, uint total) {
    UNROLL for (uint n = 0; n < KEYS_IN_FLIGHT * LANE_PIECES; n++) {
        if (firstKey + TURN_KEYS <= filled || firstKey + n / LANE_PIECES * TEAMS + team < filled) continue;
        bool isNew = firstKey + n / LANE_PIECES * TEAMS + team < total;
        keys[n] = isNew ? exactHalves(freshPiece(NEW_KEY, n % LANE_PIECES)) : uvec4(0);
        values[n] = isNew ? exactHalves(freshPiece(NEW_VALUE, n % LANE_PIECES)) : uvec4(0);
    }
    return firstKey + team < total ? ceilDiv(total - firstKey - team, TEAMS) : 0;
}

Parts partOf(uint head, uint number) {
    return Parts(rowAddress(p.parts, (batch * p.heads + firstHead + head) * p.splits + number, D + 2, F32));
}

void storeResult(uint head, uint column, float value) {
    Address row = rowAddress(p.result, batch, RESULT_BATCH_STRIDE, RESULT_TYPE);
    storeOne(rowAddress(row, firstHead + head, RESULT_HEAD_STRIDE, RESULT_TYPE), column, RESULT_TYPE, value);
}

// Needs a barrier after `teamTops` is written, and after the last head.
void joinTeams(uint head, bool isPartial) {
    float top = LOWEST;
    UNROLL for (uint other = 0; other < TEAMS; other++) top = max(top, teamTops[head * TEAMS + other]);
    float shrink = raiseTop(softmaxes[head], top, 1);
    if (lane == 0) teamWeights[team] = softmaxes[head].sum;
    UNROLL for (uint n = 0; n < 2 * LANE_PIECES; n++)
        if (hasPiece(n / 2))
            teamSums[(team * PIECES + pieceOf(n / 2)) * 2 + n % 2] = sums[head * LANE_PIECES + n / 2][n % 2] * shrink;
    barrier();
    for (uint column = gl_LocalInvocationIndex; column < D; column += THREADS) {
        vec2 total = vec2(0);
        UNROLL for (uint other = 0; other < TEAMS; other++)
            total += vec2(teamSums[(other * D + column) / 4][column % 4], teamWeights[other]);
        float mean = total.y == 0 ? 0 : total.x / total.y;
        if (!isPartial) storeResult(head, column, mean);
        if (isPartial) partOf(head, split).at[column] = mean;
        if (isPartial && column < 2) partOf(head, split).at[D + column] = column == 0 ? top : total.y;
    }
}

void mergeParts(uint head, uint column, uint count) {
    Softmax whole = NO_KEYS;
    float sum = 0;
    for (uint first = 0; first < count; first += 4) {
        UNROLL for (uint i = 0; i < 4; i++) {
            Parts part = partOf(head, min(first + i, count - 1));
            vec3 found = vec3(part.at[column], part.at[D], part.at[D + 1]);
            sum *= raiseTop(whole, found.y, 1);
            float weight = first + i < count ? found.z * weightOf(found.y, whole.top) : 0;
            whole.sum += weight;
            sum += weight * found.x;
        }
    }
    storeResult(head, column, whole.sum == 0 ? 0 : sum / whole.sum);
}

// True for the last of `count` callers.
bool arrive(uint counter, uint count) {
    if (atomicAdd(Counters(p.arrivals).at[counter], 1) + 1 < count) return false;
    Counters(p.arrivals).at[counter] = 0;
    return true;
}

void main() {
    batch = groupIndex();
    firstHead = takeDigit(batch, p.heads / HEADS) * HEADS;
    split = takeDigit(batch, p.splits);
    if (batch >= p.batches) return;
    uint me = gl_SubgroupID * gl_SubgroupSize + gl_SubgroupInvocationID, firstKey = split * TURN_KEYS;
    team = me / KEY_LANES;
    lane = me % KEY_LANES;
    cacheRow = (batch * (p.heads / GROUP) + firstHead / GROUP) * p.capacity;
    uint given = lengthOf(batch), filled = min(given, p.capacity), total = min(filled + 1, p.capacity);
    // The first keys need not wait for the length.
    fetchKeys(firstKey, split == 0 ? p.capacity : filled);
    for (uint at = me; at < (HEADS + 2) * D / 2; at += THREADS) takeNewPair(at / (D / 2), at % (D / 2), given);
    barrier();
    // The length may change only when every workgroup of the sequence has read it.
    if (me == THREADS - 1 && arrive(batch, p.heads / HEADS * p.splits)) advance(batch, given);
    uint parts = min(ceilDiv(total, TURN_KEYS), p.splits);
    if (split >= parts) return;

    UNROLL for (uint n = 0; n < HEADS * LANE_PIECES; n++) {
        queries[n] = freshPiece(n / LANE_PIECES, n % LANE_PIECES);
        sums[n] = Eight(0);
        softmaxes[n / LANE_PIECES] = NO_KEYS;
    }
    [[dont_unroll]] while (firstKey < total) {
        uint count = settleKeys(firstKey, filled, total);
        EACH_OF_4(head, HEADS, addKeys(head, count))
        firstKey += p.splits * TURN_KEYS;
        if (firstKey < total) fetchKeys(firstKey, filled);
    }

    UNROLL for (uint head = 0; head < HEADS; head++) if (lane == 0) teamTops[head * TEAMS + team] = softmaxes[head].top;
    EACH_OF_4(head, HEADS, barrier(); joinTeams(head, parts > 1))
    if (parts == 1) return;
    memoryBarrierBuffer();
    barrier();
    if (me == 0) isLast = arrive(p.batches + (batch * p.heads + firstHead) / HEADS, parts);
    memoryBarrierBuffer();
    barrier();
    for (uint at = me; isLast && at < HEADS * D; at += THREADS) mergeParts(at / D, at % D, parts);
}
