#version 460
// Takes a sequence's chunks in turn (chunks.glsl). A workgroup of eight subgroups keeps COLUMNS of a head's state in its
// matrices. A stack times so many columns is four by two matrices: one for each subgroup. With FETCHES_AHEAD, each
// operand from memory is fetched for the next chunk as soon as this one has used it.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"
#include "lib/matrix_arrays.glsl"

layout(push_constant) uniform Arguments {
    Address v, state, y, bounds, keys, solved, factors;
    ivec2 vStrides;
    uint sequences, tokens, first, last;
} p;

#include "recurrent/chunks.glsl"

layout(constant_id = 9) const uint DV = 128;  // a multiple of COLUMNS
layout(constant_id = 10) const uint V_TYPE = F32;
layout(constant_id = 11) const uint Y_TYPE = F32;
layout(constant_id = 12) const bool FETCHES_AHEAD = true;

#define MatrixHalves coopmat<float16_t, gl_ScopeSubgroup, SHAPE_M, SHAPE_N, gl_MatrixUseAccumulator>

const uint TEAM = 8, COLUMNS = 2 * SHAPE_N, FOURS = COLUMNS / 4;
const uint STRIPS = (DK / SHAPE_M + TEAM - 1) / TEAM;  // of SHAPE_M rows of the state, in one subgroup
const uint KEY_STEPS = DK / SHAPE_K, TOKEN_STEPS = CHUNK / SHAPE_K;
const uint PITCH = COLUMNS / 8 + 1, SUMS_PITCH = FOURS + 1, LOW = (DK > CHUNK ? DK : CHUNK) * PITCH;

shared uvec4 halves[2 * LOW];  // high parts and then low ones: of the state, of R, and of CHANGES R, in turn
shared vec4 products[2 * CHUNK * SUMS_PITCH];
shared vec4 peaks[2][TEAM / 4];

Sequence sequence = Sequence(0, 0, 0, 0, 0);
uint head = 0, firstColumn = 0;
MatrixSums state[2 * STRIPS];
MatrixX keysHigh[KEY_STEPS], keysLow[KEY_STEPS], solvedHigh[TOKEN_STEPS], solvedLow[TOKEN_STEPS];
MatrixX turnedHigh[STRIPS * TOKEN_STEPS], turnedLow[STRIPS * TOKEN_STEPS];  // of K^T
uvec4 nextV = uvec4(0);
vec4 nextOfKey = vec4(0), nextOfQuery = vec4(0);

uint ownRow() { return gl_SubgroupID / 2 * SHAPE_M; }
uint ownColumn() { return gl_SubgroupID % 2 * SHAPE_N; }
// Subgroups and invocations that are left over repeat another's work.
uint stateRow(uint strip) { return min((strip * TEAM + gl_SubgroupID) * SHAPE_M, DK - SHAPE_M); }
uint ownToken() { return gl_LocalInvocationIndex / FOURS % CHUNK; }
uint ownFour() { return gl_LocalInvocationIndex % FOURS; }
uint fourInToken() { return (head * DV + firstColumn) / 4 + ownFour(); }

Address keysOf(uint chunk) { return stackAt(p.keys, chunk * KEY_HEADS + head / (VALUE_HEADS / KEY_HEADS), DK); }

void fetchKeys(uint chunk) {
    Address stack = keysOf(chunk);
    EACH_OF_16(i, KEY_STEPS, LOAD_FROM_STACK(keysHigh[i], keysLow[i], stack, DK, ownRow(), i * SHAPE_K, BY_ROWS))
}

void fetchSolved(uint chunk) {
    Address stack = stackAt(p.solved, chunk * VALUE_HEADS + head, CHUNK);
    EACH_OF_2(i, TOKEN_STEPS, LOAD_FROM_STACK(solvedHigh[i], solvedLow[i], stack, CHUNK, ownRow(), i * SHAPE_K, BY_ROWS))
}

void fetchTurned(uint chunk) {
    Address stack = keysOf(chunk);
    EACH_OF_4(i, STRIPS * TOKEN_STEPS,
              LOAD_FROM_STACK(turnedHigh[i], turnedLow[i], stack, DK, i % TOKEN_STEPS * SHAPE_K,
                              stateRow(i / TOKEN_STEPS), BY_COLUMNS))
}

void fetchToken(uint chunk, uint first) {
    Address v = tokenAddress(p.v, p.vStrides, sequence.row, min(first + ownToken(), sequence.end - 1), V_TYPE);
    Address factors = rowAddress(p.factors, chunk * VALUE_HEADS + head, 8 * CHUNK, F32);
    nextV = loadField(v, fourInToken(), 4 * sizeOf(V_TYPE));
    nextOfKey = loadFour(factors, ownToken(), F32);
    nextOfQuery = loadFour(factors, CHUNK + ownToken(), F32);
}

// The power of two by which the workgroup's values are too large for float16. It has a barrier.
int sharedShift(uint turn, float peak) {
    peak = subgroupMax(peak);
    if (gl_SubgroupInvocationID == 0) peaks[turn][gl_SubgroupID / 4][gl_SubgroupID % 4] = peak;
    barrier();
    return shiftOf(exponentOf(peakOf(Eight(peaks[turn][0], peaks[turn][1]))));
}

float peakIn(MatrixSums values) {
    float peak = 0;
    UNROLL for (int e = 0; e < values.length(); e++) peak = max(peak, abs(values[e]));
    return peak;
}

void shareMatrix(MatrixSums values, float gain, uint row, uint column) {
    MatrixSums high = values * gain, low = high;
    UNROLL for (int e = 0; e < high.length(); e++) {
        high[e] = highPart(high[e]);
        low[e] = (low[e] - high[e]) * LOW_GAIN;
    }
    coopMatStore(MatrixHalves(high), halves, row * PITCH + column / 8, PITCH, BY_ROWS);
    coopMatStore(MatrixHalves(low), halves, LOW + row * PITCH + column / 8, PITCH, BY_ROWS);
}

void shareFour(vec4 values) {
    vec4 high = highPart(values), low = (values - high) * LOW_GAIN;
    uint piece = ownToken() * PITCH + ownFour() / 2, word = ownFour() % 2 * 2;
    halves[piece][word] = packHalf2x16(high.xy);
    halves[piece][word + 1] = packHalf2x16(high.zw);
    halves[LOW + piece][word] = packHalf2x16(low.xy);
    halves[LOW + piece][word + 1] = packHalf2x16(low.zw);
}

void addTimesShared(inout MatrixSums large, inout MatrixSums small, MatrixX aHigh, MatrixX aLow, uint row, uint column) {
    MatrixW bHigh, bLow;
    coopMatLoad(bHigh, halves, row * PITCH + column / 8, PITCH, BY_ROWS);
    coopMatLoad(bLow, halves, LOW + row * PITCH + column / 8, PITCH, BY_ROWS);
    ADD_PRODUCT(large, small, aHigh, aLow, bHigh, bLow);
}

void shareProduct(MatrixSums sums) {
    coopMatStore(sums, products, ownRow() * SUMS_PITCH + ownColumn() / 4, SUMS_PITCH, BY_ROWS);
}

vec4 ownProducts(uint firstRow) { return products[(firstRow + ownToken()) * SUMS_PITCH + ownFour()]; }

// Leaves K S over Q S in `products`, and gives what undoes the state's scaling.
float multiplyState(uint chunk) {
    float peak = 0;
    EACH_OF_4(i, 2 * STRIPS, peak = max(peak, peakIn(state[i])))
    int shift = sharedShift(0, peak);
    EACH_OF_4(i, 2 * STRIPS, shareMatrix(state[i], powerOfTwo(-shift), stateRow(i / 2), i % 2 * SHAPE_N))
    barrier();
    MatrixSums large = MatrixSums(0), small = MatrixSums(0);
    if (FETCHES_AHEAD) {
        EACH_OF_16(i, KEY_STEPS, addTimesShared(large, small, keysHigh[i], keysLow[i], i * SHAPE_K, ownColumn()))
    }
    [[dont_unroll]] for (uint depth = 0; !FETCHES_AHEAD && depth < DK; depth += SHAPE_K) {
        MatrixX high, low;
        LOAD_FROM_STACK(high, low, keysOf(chunk), DK, ownRow(), depth, BY_ROWS);
        addTimesShared(large, small, high, low, depth, ownColumn());
    }
    shareProduct(JOINED(large, small));
    return powerOfTwo(shift);
}

// Leaves CHANGES R in `halves` and ANSWERS R in `products`, and gives what undoes the scaling of each.
vec2 multiplyRest(vec4 rest) {
    int shift = sharedShift(1, peakOf(Eight(rest, rest)));
    shareFour(rest * powerOfTwo(-shift));
    barrier();
    MatrixSums large = MatrixSums(0), small = MatrixSums(0);
    EACH_OF_2(i, TOKEN_STEPS, addTimesShared(large, small, solvedHigh[i], solvedLow[i], i * SHAPE_K, ownColumn()))
    MatrixSums sums = JOINED(large, small);
    bool hasChanges = ownRow() < CHUNK;
    int ofChanges = sharedShift(0, hasChanges ? peakIn(sums) : 0);
    if (hasChanges) shareMatrix(sums, powerOfTwo(-ofChanges), ownRow(), ownColumn());
    else shareProduct(sums);
    return vec2(powerOfTwo(shift + ofChanges), powerOfTwo(shift));
}

MatrixSums updateOf(uint strip, uint column) {
    MatrixSums large = MatrixSums(0), small = MatrixSums(0);
    EACH_OF_2(i, TOKEN_STEPS, addTimesShared(large, small, turnedHigh[strip * TOKEN_STEPS + i],
                                             turnedLow[strip * TOKEN_STEPS + i], i * SHAPE_K, column))
    return JOINED(large, small);
}

void store(uint token, vec4 values) {
    storeFour(resultAddress(p.y, sequence.row, token, VALUE_HEADS * DV, Y_TYPE), fourInToken(), Y_TYPE, values);
}

void advance(uint chunk, uint first) {
    uint next = chunk + uint(first + CHUNK < sequence.end);
    float ofState = multiplyState(chunk);
    if (FETCHES_AHEAD) fetchKeys(next);
    else fetchSolved(chunk);
    barrier();
    vec4 v = V_TYPE == F32 ? uintBitsToFloat(nextV) : vec4(widenTwo(nextV.x, V_TYPE), widenTwo(nextV.y, V_TYPE));
    vec4 ofKey = nextOfKey, ofQuery = nextOfQuery, y = ownProducts(CHUNK) * ofQuery.x * ofState;
    fetchToken(next, first + CHUNK);
    vec2 ofRest = multiplyRest(v - ownProducts(0) * ofKey.x * ofState);
    if (FETCHES_AHEAD) fetchSolved(next);
    else fetchTurned(chunk);
    barrier();
    if (first + ownToken() < sequence.end) store(first + ownToken(), y + ownProducts(CHUNK) * ofQuery.y * ofRest.y);
    float ofChanges = ofKey.y * ofRest.x;
    EACH_OF_4(i, 2 * STRIPS, state[i] = state[i] * ofKey.z + updateOf(i / 2, i % 2 * SHAPE_N) * ofChanges)
    if (FETCHES_AHEAD) fetchTurned(next);
}

uint placeInState(uint matrix) { return (stateRow(matrix / 2) * DV + firstColumn + matrix % 2 * SHAPE_N) / 4; }

void main() {
    uint index = groupIndex();
    firstColumn = takeDigit(index, DV / COLUMNS) * COLUMNS;
    head = takeDigit(index, VALUE_HEADS);
    if (index >= p.sequences) return;
    sequence = partAt(index);
    for (uint i = ownToken(); i < paddingOf(sequence); i += CHUNK) store(paddingToken(sequence, i), vec4(0));
    if (sequence.start == sequence.end) return;

    uint chunk = firstChunkOf(index, sequence);
    Words4Out matrix = Words4Out(rowAddress(p.state, index * VALUE_HEADS + head, DK * DV, F32));
    EACH_OF_4(i, 2 * STRIPS, coopMatLoad(state[i], matrix.at, placeInState(i), DV / 4, BY_ROWS))
    fetchToken(chunk, sequence.start);
    if (FETCHES_AHEAD) {
        fetchKeys(chunk);
        fetchSolved(chunk);
        fetchTurned(chunk);
    }
    [[dont_unroll]] for (uint first = sequence.start; first < sequence.end; first += CHUNK) advance(chunk++, first);
    EACH_OF_4(i, 2 * STRIPS, coopMatStore(state[i], matrix.at, placeInState(i), DV / 4, BY_ROWS))
}
