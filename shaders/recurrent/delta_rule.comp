#version 460
// The gated delta rule, token by token, from `p.first` to `p.last`. The columns of a head's state never meet, so a
// workgroup takes COLUMNS of them. An invocation keeps one of a column's SLICES in registers, and the slices add up
// their sums through shared memory. Operands pass through it a TILE of tokens at a time, while the next tile loads.
#include "lib/common.glsl"
#include "lib/elements.glsl"

layout(push_constant) uniform Arguments {
    Address q, k, v, g, beta, state, y, bounds;
    ivec2 qStrides, kStrides, vStrides, gStrides, betaStrides;
    uint sequences, tokens, first, last;
    float scale;
} p;

#include "recurrent/sequences.glsl"

layout(constant_id = 3) const uint KEY_HEADS = 1;
layout(constant_id = 4) const uint VALUE_HEADS = 1;
layout(constant_id = 5) const uint DK = 128;
layout(constant_id = 6) const uint DV = 128;
layout(constant_id = 7) const uint SLICES = 4;
layout(constant_id = 8) const uint COLUMNS = 32;  // THREADS / SLICES
layout(constant_id = 9) const uint TILE = 8;
layout(constant_id = 10) const bool NORMALIZES = false;
layout(constant_id = 11) const bool ALIGNED = false;  // q and k can be read in fours
layout(constant_id = 12) const uint Q_TYPE = F32;
layout(constant_id = 13) const uint K_TYPE = F32;
layout(constant_id = 14) const uint V_TYPE = F32;
layout(constant_id = 15) const uint G_TYPE = F32;
layout(constant_id = 16) const uint BETA_TYPE = F32;
layout(constant_id = 17) const uint Y_TYPE = F32;

const uint HELD = (DK + 4 * SLICES - 1) / (4 * SLICES);  // fours of rows in a slice
const uint FOURS = HELD * SLICES;  // in a key, with zeros after DK
const uint LOADERS = SLICES * COLUMNS / TILE;  // invocations that load each token
const uint KEY_LOADS = (FOURS + LOADERS - 1) / LOADERS, VALUE_LOADS = (COLUMNS + LOADERS - 1) / LOADERS;
const float NORM_EPS = 1e-6;

shared vec4 queries[TILE][FOURS], keys[TILE][FOURS];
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
uint loadedToken() { return gl_LocalInvocationIndex / LOADERS; }
uint loadedPlace(uint turn) { return gl_LocalInvocationIndex % LOADERS + turn * LOADERS; }

uint fetchOne(Address token, uint index, uint type) { return loadField(token, index, sizeOf(type)).x; }

uvec4 fetchFour(Address token, uint four, uint type) {
    uint first = head / (VALUE_HEADS / KEY_HEADS) * DK;
    if (ALIGNED) return loadField(token, first / 4 + min(four, DK / 4 - 1), 4 * sizeOf(type));
    uvec4 at = first + min(4 * four + uvec4(0, 1, 2, 3), DK - 1);
    return uvec4(fetchOne(token, at.x, type), fetchOne(token, at.y, type),
                 fetchOne(token, at.z, type), fetchOne(token, at.w, type));
}

vec4 widenFour(uvec4 bits, uint four, uint type) {
    vec4 wide = vec4(widen(bits.x, type), widen(bits.y, type), widen(bits.z, type), widen(bits.w, type));
    if (ALIGNED && type != F32) wide = vec4(widenTwo(bits.x, type), widenTwo(bits.y, type));
    if (4 * KEY_LOADS * LOADERS == DK) return wide;
    return mix(vec4(0), wide, lessThan(4 * four + uvec4(0, 1, 2, 3), uvec4(DK)));
}

// Past the end it loads the last token again, which costs less than a branch.
void fetchTile(uint first) {
    uint row = sequence.row, token = min(first + loadedToken(), sequence.end - 1);
    Address q = tokenAddress(p.q, p.qStrides, row, token, Q_TYPE);
    Address k = tokenAddress(p.k, p.kStrides, row, token, K_TYPE);
    Address v = tokenAddress(p.v, p.vStrides, row, token, V_TYPE);
    UNROLL for (uint i = 0; i < KEY_LOADS; i++) nextQ[i] = fetchFour(q, loadedPlace(i), Q_TYPE);
    UNROLL for (uint i = 0; i < KEY_LOADS; i++) nextK[i] = fetchFour(k, loadedPlace(i), K_TYPE);
    UNROLL for (uint i = 0; i < VALUE_LOADS; i++) {
        nextV[i] = fetchOne(v, head * DV + min(firstColumn + loadedPlace(i), DV - 1), V_TYPE);
    }
    nextG = fetchOne(tokenAddress(p.g, p.gStrides, row, token, G_TYPE), head, G_TYPE);
    nextBeta = fetchOne(tokenAddress(p.beta, p.betaStrides, row, token, BETA_TYPE), head, BETA_TYPE);
}

// A slow decay is applied many times over, and so would be a bias in the driver's `exp`.
float decayOf(float g) { return abs(g) < 1.0 / 16 ? 1 + g * (1 + g * (0.5 + g * (1.0 / 6 + g * (1.0 / 24)))) : exp(g); }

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

float sumOf(vec4 four) { return (four.x + four.y) + (four.z + four.w); }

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
    Address y = resultAddress(sequence.row, token, VALUE_HEADS * DV, Y_TYPE);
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
    Sequence whole = sequenceAt(index);
    uvec4 cut = clamp(uvec4(whole.before, whole.start, whole.end, whole.after), p.first, p.last);
    sequence = Sequence(whole.row, cut.x, cut.y, cut.z, cut.w);
    for (uint i = ownSlice(); i < paddingOf(sequence); i += SLICES) store(paddingToken(sequence, i), 0);
    if (sequence.start == sequence.end) return;

    fetchTile(sequence.start);
    Address matrix = rowAddress(p.state, index * VALUE_HEADS + head, DK * DV, F32);
    WordsOut slice = WordsOut(matrix + 4 * (4 * ownSlice() * DV + firstColumn + ownColumn()));
    UNROLL for (uint i = 0; i < 4 * HELD; i++) {
        if (isInState(i)) state[i / 4][i % 4] = uintBitsToFloat(slice.at[rowOf(i) * DV]);
    }
    for (uint first = sequence.start; first < sequence.end; first += TILE) {
        uint count = min(sequence.end - first, TILE);
        stageTile();
        fetchTile(first + TILE);
        for (uint token = 0; token < count; token++) advance(token);
        storeTile(first, count);
    }
    UNROLL for (uint i = 0; i < 4 * HELD; i++) {
        if (isInState(i)) slice.at[rowOf(i) * DV] = floatBitsToUint(state[i / 4][i % 4]);
    }
}
