#version 460
// A few new tokens of each sequence, in one dispatch: norm and turn q and k, append k and v to a float16 cache, and attend.
// A workgroup has one query head of one token, and a share of the keys. A team of KEY_LANES lanes takes a key, in
// float32. Of the workgroups that share a head, the last to finish merges their parts, in a fixed order.
// The grid's axes are the heads, the splits, and the tokens of all sequences.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"
#include "lib/prologue.glsl"
#include "attention/softmax.glsl"

layout(constant_id = 1) const uint D = 128;  // both are multiples of 8
layout(constant_id = 2) const uint DV = 128;
layout(constant_id = 3) const bool IS_LATENT = false;  // a value is the start of its key
layout(constant_id = 4) const uint GROUP = 1;
layout(constant_id = 6) const uint KEYS_IN_FLIGHT = 4;
layout(constant_id = 7) const uint KEY_LANES = 8;
layout(constant_id = 8) const uint SQUAD_LANES = 8;  // so many neighbours are sure to share a subgroup
layout(constant_id = 9) const uint LEAST_TURNS = 1;  // of a split, since merging costs as much as several
layout(constant_id = 10) const uint RESULT_TYPE = F16;
layout(constant_id = 11) const uint RESULT_BATCH_STRIDE = 0;
layout(constant_id = 12) const uint RESULT_HEAD_STRIDE = 0;
layout(constant_id = 13) const uint WINDOW = 0;  // the keys that a query sees, its own included; 0 is all
layout(constant_id = 14) const uint SOFTCAP_BITS = 0;
layout(constant_id = 15) const uint SINK_TYPE = ABSENT;
layout(constant_id = 16) const uint MASK_LENGTH = 0;  // of a boolean mask's rows, which hides any later key
layout(constant_id = 17) const uint MASK_STRIDE = 0;
layout(constant_id = 18) const uint TOKENS = 1;
layout(constant_id = 19) const uint RESULT_TOKEN_STRIDE = 0;
layout(constant_id = 46) const uint PAGE = 0;  // its tokens, if the cache has pages. The lengths then count the new ones already

layout(push_constant) uniform Arguments {
    Address q, k, v, result, kCache, vCache, lengths, overflowed, kNorm;
    Address forKeys;         // their mask, or their block table
    Address forQueries;      // their norm's weights, or their sinks
    Address table, factors;  // those of lib/rotation.glsl, or else the cosines and the sines
    Address parts;           // [batches, tokens, heads, splits, DV + 2]: weighted sums, their top score, and their weights
    Address arrivals;        // zeros, and so again afterwards: for each sequence one, and one for each head of a token
    uint capacity;
    float scale;
} p;

layout(buffer_reference, buffer_reference_align = 4) coherent buffer Counters { uint at[]; };
layout(buffer_reference, buffer_reference_align = 4) coherent buffer Parts { float at[]; };

#include "attention/kv_lengths.glsl"

const uint TEAMS = THREADS / KEY_LANES, SQUADS = THREADS / SQUAD_LANES, TURN_KEYS = TEAMS * KEYS_IN_FLIGHT;
const uint PIECES = D / 8, LANE_PIECES = (PIECES + KEY_LANES - 1) / KEY_LANES;
const uint V_PIECES = DV / 8, LANE_V_PIECES = (V_PIECES + KEY_LANES - 1) / KEY_LANES;
const uint PARTS_IN_FLIGHT = 8;

shared vec4 squadSums[SQUADS * DV / 4];
shared vec2 squadSoftmaxes[SQUADS];
shared bool isLast;

uint batch, token, head, split, me, team, lane, firstRow;
uvec4 keys[KEYS_IN_FLIGHT * LANE_PIECES], values[KEYS_IN_FLIGHT * LANE_PIECES];
bool areSeen[KEYS_IN_FLIGHT];
Eight queries[LANE_PIECES], sums[LANE_V_PIECES];
Softmax ofTeam = NO_KEYS;

uint pieceOf(uint i) { return min(lane + i * KEY_LANES, PIECES - 1); }
bool hasPiece(uint i) { return PIECES % KEY_LANES == 0 || lane + i * KEY_LANES < PIECES; }
Eight widenHalfEight(uvec4 words) { return widenEight(DensePiece(words, words), F16); }

uint cacheRowOf(uint key) {
    const uint SLOTS = max(PAGE, 1);
    if (PAGE == 0) return firstRow + slotOf(key);
    uint page = Words(p.forKeys).at[batch * (p.capacity / SLOTS) + key / SLOTS];
    return page * (gl_NumWorkGroups.x / GROUP * SLOTS) + firstRow + key % SLOTS;
}

#include "attention/step_inputs.glsl"

uint keyOf(uint firstKey, uint n) { return firstKey + n * TEAMS + team; }

void fetchKeys(uint firstKey, uint end) {
    UNROLL for (uint n = 0; n < KEYS_IN_FLIGHT * LANE_PIECES; n++) {
        uint row = cacheRowOf(min(keyOf(firstKey, n / LANE_PIECES), max(end, 1) - 1));
        keys[n] = Words4(rowAddress(p.kCache, row, D, F16)).at[pieceOf(n % LANE_PIECES)];
        values[n] = IS_LATENT ? uvec4(0) : Words4(rowAddress(p.vCache, row, D, F16)).at[pieceOf(n % LANE_PIECES)];
    }
    UNROLL for (uint n = 0; n < KEYS_IN_FLIGHT; n++) {
        uint key = min(keyOf(firstKey, n), MASK_LENGTH - 1);
        areSeen[n] = MASK_LENGTH == 0 || uint(Bytes(rowAddress(p.forKeys, batch, MASK_STRIDE, U8)).at[key]) != 0;
    }
}

// The new tokens take their places among the fetched keys. Hidden slots may hold anything, even NaN.
void settleKeys(uint firstKey, uint filled, uint total) {
    if (MASK_LENGTH == 0 && firstKey + TURN_KEYS <= filled) return;
    UNROLL for (uint n = 0; n < KEYS_IN_FLIGHT; n++) {
        uint key = keyOf(firstKey, n);
        areSeen[n] = areSeen[n] && key < total && (MASK_LENGTH == 0 || key < MASK_LENGTH);
        UNROLL for (uint i = 0; i < LANE_PIECES; i++) {
            uint at = n * LANE_PIECES + i, fresh = min(key - filled, token) * 2 * PIECES + pieceOf(i);
            if (key - filled <= token) keys[at] = freshHalves[fresh];
            if (key - filled <= token && !IS_LATENT) values[at] = freshHalves[PIECES + fresh];
            if (!areSeen[n] && IS_LATENT) keys[at] = uvec4(0);
            if (!areSeen[n]) values[at] = uvec4(0);
        }
    }
}

float scoreOf(uint key) {
    float score = 0;
    UNROLL for (uint i = 0; i < LANE_PIECES; i++) {
        Eight q = queries[i], k = widenHalfEight(keys[key * LANE_PIECES + i]);
        score += hasPiece(i) ? addProducts(q[0], k[0], dot(q[1], k[1])) : 0;
    }
    UNROLL for (uint bit = 1; bit < KEY_LANES; bit *= 2) score += subgroupShuffleXor(score, bit);
    return SOFTCAP_BITS == 0 ? score : capped(score, uintBitsToFloat(SOFTCAP_BITS));
}

void shrinkSums(float top) {
    float shrink = raiseTop(ofTeam, top, 1);
    UNROLL for (uint i = 0; i < LANE_V_PIECES; i++) sums[i] *= shrink;
}

void addKeys() {
    float scores[KEYS_IN_FLIGHT], top = LOWEST;
    UNROLL for (uint n = 0; n < KEYS_IN_FLIGHT; n++) {
        scores[n] = scoreOf(n);
        top = areSeen[n] ? max(top, scores[n]) : top;
    }
    shrinkSums(top);
    UNROLL for (uint n = 0; n < KEYS_IN_FLIGHT; n++) {
        float weight = areSeen[n] ? weightOf(scores[n], ofTeam.top) : 0;
        ofTeam.sum += weight;
        UNROLL for (uint i = 0; i < LANE_V_PIECES; i++) {
            uint at = n * LANE_PIECES + i;
            sums[i] += weight * widenHalfEight(IS_LATENT ? keys[at] : values[at]);
        }
    }
}

Parts partOf(uint number) {
    uint row = (gl_WorkGroupID.z * gl_NumWorkGroups.x + head) * gl_NumWorkGroups.y + number;
    return Parts(rowAddress(p.parts, row, DV + 2, F32));
}

// `sum` is weighted as the softmax's own.
void storeResult(uint column, float sum, Softmax softmax, float sink) {
    float value = sum * shareOf(softmax.top, SINK_TYPE == ABSENT ? softmax : withSink(softmax, sink));
    Address row = headOf(p.result, RESULT_BATCH_STRIDE, head, RESULT_HEAD_STRIDE, RESULT_TYPE);
    storeOne(rowAddress(row, token, RESULT_TOKEN_STRIDE, RESULT_TYPE), column, RESULT_TYPE, value);
}

// The teams of a squad add up by shuffles.
void shareSquad() {
    float top = ofTeam.top;
    UNROLL for (uint bit = KEY_LANES; bit < SQUAD_LANES; bit *= 2) top = max(top, subgroupShuffleXor(top, bit));
    shrinkSums(top);
    float sum = ofTeam.sum;
    UNROLL for (uint bit = KEY_LANES; bit < SQUAD_LANES; bit *= 2) sum += subgroupShuffleXor(sum, bit);
    if (me % SQUAD_LANES == 0) squadSoftmaxes[me / SQUAD_LANES] = vec2(top, sum);
    UNROLL for (uint n = 0; n < 2 * LANE_V_PIECES; n++) {
        uint piece = lane + n / 2 * KEY_LANES;
        vec4 four = sums[n / 2][n % 2];
        UNROLL for (uint bit = KEY_LANES; bit < SQUAD_LANES; bit *= 2) four += subgroupShuffleXor(four, bit);
        if (me % SQUAD_LANES < KEY_LANES && piece < V_PIECES) squadSums[(me / SQUAD_LANES * V_PIECES + piece) * 2 + n % 2] = four;
    }
}

void joinSquads(bool isPartial, float sink) {
    shareSquad();
    barrier();
    for (uint column = me; column < DV; column += THREADS) {
        Softmax whole = NO_KEYS;
        float sum = 0;
        UNROLL for (uint squad = 0; squad < SQUADS; squad++) whole.top = max(whole.top, squadSoftmaxes[squad].x);
        UNROLL for (uint squad = 0; squad < SQUADS; squad++) {
            float shrink = weightOf(squadSoftmaxes[squad].x, whole.top);
            whole.sum += shrink * squadSoftmaxes[squad].y;
            sum += shrink * squadSums[(squad * DV + column) / 4][column % 4];
        }
        if (!isPartial) storeResult(column, sum, whole, sink);
        if (isPartial) partOf(split).at[column] = sum;
        if (isPartial && column < 2) partOf(split).at[DV + column] = column == 0 ? whole.top : whole.sum;
    }
}

void mergeParts(uint column, uint count, float sink) {
    Softmax whole = NO_KEYS;
    float sum = 0;
    for (uint first = 0; first < count; first += PARTS_IN_FLIGHT) {
        vec3 found[PARTS_IN_FLIGHT];
        UNROLL for (uint i = 0; i < PARTS_IN_FLIGHT; i++) {
            Parts part = partOf(min(first + i, count - 1));
            found[i] = vec3(part.at[column], part.at[DV], part.at[DV + 1]);
        }
        UNROLL for (uint i = 0; i < PARTS_IN_FLIGHT; i++) {
            sum *= raiseTop(whole, found[i].y, 1);
            float shrink = first + i < count ? weightOf(found[i].y, whole.top) : 0;
            whole.sum += shrink * found[i].z;
            sum += first + i < count ? shrink * found[i].x : 0;
        }
    }
    storeResult(column, sum, whole, sink);
}

// True for the last of `count` callers.
bool arrive(uint counter, uint count) {
    uint at = batch * (TOKENS * gl_NumWorkGroups.x + 1) + counter;
    if (atomicAdd(Counters(p.arrivals).at[at], 1) + 1 < count) return false;
    Counters(p.arrivals).at[at] = 0;
    return true;
}

void main() {
    head = gl_WorkGroupID.x;
    split = gl_WorkGroupID.y;
    batch = gl_WorkGroupID.z / TOKENS;
    token = gl_WorkGroupID.z % TOKENS;
    me = gl_SubgroupID * gl_SubgroupSize + gl_SubgroupInvocationID;
    team = me / KEY_LANES;
    lane = me % KEY_LANES;
    firstRow = PAGE > 0 ? head / GROUP * PAGE : (batch * gl_NumWorkGroups.x + head) / GROUP * p.capacity;
    // An idle sequence on pages wraps round to no room, and so appends nothing.
    uint given = lengthOf(batch) - (PAGE > 0 ? TOKENS : 0), filled = min(given, mostTokens()), total = min(filled + token + 1, mostTokens());
    if (PAGE > 0 && int(given) < 0) total = filled = 0;
    uint start = WINDOW > 0 ? max(total, WINDOW) - WINDOW : 0, firstKey = start + split * TURN_KEYS;
    uint parts = min(ceilDiv(total - start, LEAST_TURNS * TURN_KEYS), gl_NumWorkGroups.y);
    if (PAGE > 0) parts = max(parts, 1);  // which gives an idle sequence its zeros
    float sink = SINK_TYPE == ABSENT ? 0 : loadOne(p.forQueries, head, SINK_TYPE);
    // The first keys need not wait for the length.
    if (WINDOW == 0 && split == 0) fetchKeys(0, p.capacity);
    else fetchKeys(firstKey, split < parts ? filled : 0);
    if (split == 0 || split < parts) takeNewRows(given);
    barrier();
    // The length may change only when every workgroup of the sequence has read it.
    if (PAGE == 0 && me == THREADS - 1 && arrive(0, TOKENS * gl_NumWorkGroups.x * gl_NumWorkGroups.y))
        advance(batch, given, TOKENS);
    if (split >= parts) return;

    UNROLL for (uint i = 0; i < LANE_PIECES; i++) queries[i] = Eight(freshQuery[2 * pieceOf(i)], freshQuery[2 * pieceOf(i) + 1]);
    UNROLL for (uint i = 0; i < LANE_V_PIECES; i++) sums[i] = Eight(0);
    [[dont_unroll]] while (firstKey < total) {
        settleKeys(firstKey, filled, total);
        addKeys();
        firstKey += parts * TURN_KEYS;
        if (firstKey < total) fetchKeys(firstKey, filled);
    }

    joinSquads(parts > 1, sink);
    if (parts == 1) return;
    memoryBarrierBuffer();
    barrier();
    if (me == 0) isLast = arrive(1 + token * gl_NumWorkGroups.x + gl_WorkGroupID.x, parts);
    memoryBarrierBuffer();
    barrier();
    for (uint at = me; isLast && at < DV; at += THREADS) mergeParts(at, parts, sink);
}
