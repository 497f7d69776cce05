#version 460
// The gated delta rule, token by token, from `p.first` to `p.last`. The columns of a head's state never meet, so a
// workgroup takes COLUMNS of them. An invocation keeps one of a column's SLICES in registers, and the slices add up
// their sums through shared memory.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "recurrent/gates.glsl"
#include "recurrent/scan.glsl"

layout(push_constant) uniform Arguments {
    Address q, k, v, g, beta, state, y, bounds;
    ivec2 qStrides, kStrides, vStrides, gStrides, betaStrides;
    uint sequences, tokens, first, last;
    float scale;
} p;

#include "recurrent/sequences.glsl"

layout(constant_id = 3) const uint KEY_HEADS = 1;
layout(constant_id = 4) const uint VALUE_HEADS = 1;
layout(constant_id = 6) const uint DV = 128;
layout(constant_id = 10) const bool NORMALIZES = false;
layout(constant_id = 12) const uint Q_TYPE = F32;
layout(constant_id = 13) const uint K_TYPE = F32;
layout(constant_id = 14) const uint V_TYPE = F32;
layout(constant_id = 15) const uint G_TYPE = F32;
layout(constant_id = 16) const uint BETA_TYPE = F32;
layout(constant_id = 17) const uint Y_TYPE = F32;

shared float values[TILE][COLUMNS];
shared vec2 gates[TILE];  // the decay, and beta
shared vec2 squares[TILE][LOADERS];
shared float recalled[2][SLICES][COLUMNS];  // tokens take the two in turn, which saves a barrier
shared float answers[TILE][SLICES][COLUMNS];

Sequence sequence = Sequence(0, 0, 0, 0, 0);
uint head = 0, firstColumn = 0;
vec4 state[HELD];
// The next tile stays as bits, since widening it would wait for the loads.
uvec4 nextQ[KEY_LOADS], nextK[KEY_LOADS];
uint nextV[VALUE_LOADS], nextG = 0, nextBeta = 0;

uint ownSlice() { return gl_LocalInvocationIndex / COLUMNS; }
uint ownColumn() { return gl_LocalInvocationIndex % COLUMNS; }

// Past the end it loads the last token again, which costs less than a branch.
void fetchTile(uint first) {
    uint row = sequence.row, token = min(first + loadedToken(), sequence.end - 1);
    uint keyHead = head / (VALUE_HEADS / KEY_HEADS);
    Address q = tokenAddress(p.q, p.qStrides, row, token, Q_TYPE);
    Address k = tokenAddress(p.k, p.kStrides, row, token, K_TYPE);
    Address v = tokenAddress(p.v, p.vStrides, row, token, V_TYPE);
    UNROLL for (uint i = 0; i < KEY_LOADS; i++) nextQ[i] = fetchFour(q, keyHead, loadedPlace(i), Q_TYPE);
    UNROLL for (uint i = 0; i < KEY_LOADS; i++) nextK[i] = fetchFour(k, keyHead, loadedPlace(i), K_TYPE);
    UNROLL for (uint i = 0; i < VALUE_LOADS; i++) {
        nextV[i] = fetchOne(v, head * DV + min(firstColumn + loadedPlace(i), DV - 1), V_TYPE);
    }
    nextG = fetchOne(tokenAddress(p.g, p.gStrides, row, token, G_TYPE), head, G_TYPE);
    nextBeta = fetchOne(tokenAddress(p.beta, p.betaStrides, row, token, BETA_TYPE), head, BETA_TYPE);
}

void stageTile() {
    uint token = loadedToken();
    vec4 q[KEY_LOADS], k[KEY_LOADS];
    UNROLL for (uint i = 0; i < KEY_LOADS; i++) q[i] = widenFour(nextQ[i], loadedPlace(i), Q_TYPE);
    UNROLL for (uint i = 0; i < KEY_LOADS; i++) k[i] = widenFour(nextK[i], loadedPlace(i), K_TYPE);
    vec2 factors = vec2(1);
    if (NORMALIZES) {
        vec2 own = vec2(0), total = vec2(0);
        UNROLL for (uint i = 0; i < KEY_LOADS; i++) own += vec2(dot(q[i], q[i]), dot(k[i], k[i]));
        squares[token][loadedPlace(0)] = own;
        barrier();
        UNROLL for (uint i = 0; i < LOADERS; i++) total += squares[token][i];
        factors = inversesqrt(total + NORM_EPS);
    }
    UNROLL for (uint i = 0; i < KEY_LOADS; i++) {
        if (FOURS % LOADERS != 0 && loadedPlace(i) >= FOURS) continue;
        queries[token][loadedPlace(i)] = q[i] * factors.x;
        keys[token][loadedPlace(i)] = k[i] * factors.y;
    }
    UNROLL for (uint i = 0; i < VALUE_LOADS; i++) {
        if (loadedPlace(i) < COLUMNS) values[token][loadedPlace(i)] = widen(nextV[i], V_TYPE);
    }
    if (loadedPlace(0) == 0) gates[token] = vec2(decayOf(widen(nextG, G_TYPE)), widen(nextBeta, BETA_TYPE));
    barrier();
}

void advance(uint token) {
    uint slice = ownSlice(), column = ownColumn();
    vec4 q[HELD], k[HELD], sums = vec4(0);
    UNROLL for (uint i = 0; i < HELD; i++) k[i] = keys[token][i * SLICES + slice];
    UNROLL for (uint i = 0; i < HELD; i++) q[i] = queries[token][i * SLICES + slice];
    float decay = gates[token].x, beta = gates[token].y, value = values[token][column];
    UNROLL for (uint i = 0; i < HELD; i++) sums = fma(k[i], state[i], sums);
    recalled[token % 2][slice][column] = sumOf(sums);
    barrier();
    float known = 0;
    UNROLL for (uint i = 0; i < SLICES; i++) known += recalled[token % 2][i][column];
    vec4 change = vec4(beta * (value - decay * known));
    UNROLL for (uint i = 0; i < HELD; i++) state[i] = fma(k[i], change, state[i] * decay);
    sums = vec4(0);
    UNROLL for (uint i = 0; i < HELD; i++) sums = fma(q[i], state[i], sums);
    answers[token][slice][column] = sumOf(sums);
}

void store(uint token, float value) {
    uint column = firstColumn + ownColumn();
    Address y = resultAddress(p.y, sequence.row, token, VALUE_HEADS * DV, Y_TYPE);
    if (column < DV) storeOne(y, head * DV + column, Y_TYPE, value);
}

void storeTile(uint first, uint count) {
    barrier();
    UNROLL for (uint turn = 0; turn < TILE; turn += SLICES) {
        uint token = turn + ownSlice();
        float sum = 0;
        UNROLL for (uint i = 0; i < SLICES; i++) sum += answers[min(token, TILE - 1)][i][ownColumn()];
        if (token < count) store(first + token, sum * p.scale);
    }
}

// Counted from the slice's first row. It is a constant, so one address in registers serves them all.
uint rowOf(uint held) { return held / 4 * 4 * SLICES + held % 4; }

bool isInState(uint held) {
    bool hasRow = 4 * FOURS == DK || 4 * ownSlice() + rowOf(held) < DK;
    return hasRow && (DV % COLUMNS == 0 || firstColumn + ownColumn() < DV);
}

void main() {
    UNROLL for (uint i = 0; i < HELD; i++) state[i] = vec4(0);
    UNROLL for (uint i = 0; i < KEY_LOADS; i++) nextQ[i] = nextK[i] = uvec4(0);
    UNROLL for (uint i = 0; i < VALUE_LOADS; i++) nextV[i] = 0;
    uint index = groupIndex();
    firstColumn = takeDigit(index, ceilDiv(DV, COLUMNS)) * COLUMNS;
    head = takeDigit(index, VALUE_HEADS);
    if (index >= p.sequences) return;
    sequence = partOf(sequenceAt(index), p.first, p.last);
    for (uint i = ownSlice(); i < paddingOf(sequence); i += SLICES) store(paddingToken(sequence, i), 0);
    if (sequence.start == sequence.end) return;

    if (FETCHES_AHEAD) fetchTile(sequence.start);
    Address matrix = rowAddress(p.state, index * VALUE_HEADS + head, DK * DV, F32);
    WordsOut slice = WordsOut(matrix + 4 * (4 * ownSlice() * DV + firstColumn + ownColumn()));
    UNROLL for (uint i = 0; i < 4 * HELD; i++) {
        if (isInState(i)) state[i / 4][i % 4] = uintBitsToFloat(slice.at[rowOf(i) * DV]);
    }
    for (uint first = sequence.start; first < sequence.end; first += TILE) {
        uint count = min(sequence.end - first, TILE);
        if (!FETCHES_AHEAD) fetchTile(first);
        stageTile();
        if (FETCHES_AHEAD) fetchTile(first + TILE);
        for (uint token = 0; token < count; token++) advance(token);
        storeTile(first, count);
    }
    UNROLL for (uint i = 0; i < 4 * HELD; i++) {
        if (isInState(i)) slice.at[rowOf(i) * DV] = floatBitsToUint(state[i / 4][i % 4]);
    }
}
