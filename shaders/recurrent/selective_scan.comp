#version 460
// Mamba's scan, token by token, from `p.first` to `p.last`. Each channel has a line of the state, and a workgroup takes
// COLUMNS channels of one group. B is staged as the keys, and C as the queries.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "recurrent/gates.glsl"
#include "recurrent/scan.glsl"

layout(push_constant) uniform Arguments {
    Address x, dt, a, b, c, d, dtBias, state, y, bounds;
    ivec2 xStrides, dtStrides, bStrides, cStrides;
    uint sequences, tokens, first, last;
} p;

#include "recurrent/sequences.glsl"

layout(constant_id = 3) const uint GROUPS = 1;
layout(constant_id = 4) const uint GROUP_CHANNELS = 1;
layout(constant_id = 6) const uint HEAD_CHANNELS = 1;
layout(constant_id = 10) const bool DECAYS_EACH = false;  // each element of a line has its own rate
layout(constant_id = 12) const bool SOFTPLUS = false;
layout(constant_id = 13) const bool LIMITS = false;
layout(constant_id = 14) const uint LEAST_DT = 0;  // these two are the bits of floats
layout(constant_id = 15) const uint MOST_DT = 0;
layout(constant_id = 16) const uint X_TYPE = F32;
layout(constant_id = 17) const uint DT_TYPE = F32;
layout(constant_id = 18) const uint A_TYPE = F32;
layout(constant_id = 19) const uint B_TYPE = F32;
layout(constant_id = 20) const uint C_TYPE = F32;
layout(constant_id = 21) const uint D_TYPE = ABSENT;
layout(constant_id = 22) const uint DT_BIAS_TYPE = ABSENT;
layout(constant_id = 23) const uint Y_TYPE = F32;

shared vec2 inputs[TILE][COLUMNS];  // x * dt, and the decay or, with DECAYS_EACH, dt
shared float skips[TILE][COLUMNS];
shared float answers[TILE][COLUMNS][SLICES];

Sequence sequence = Sequence(0, 0, 0, 0, 0);
uint group = 0, firstColumn = 0;
vec4 state[HELD], rates[HELD];
vec3 ofHeads[VALUE_LOADS];  // the rate, the bias of dt and the skip, for each channel that this invocation loads
// The next tile stays as bits, since widening it would wait for the loads.
uvec4 nextB[KEY_LOADS], nextC[KEY_LOADS];
uint nextX[VALUE_LOADS], nextDt[VALUE_LOADS];

// Neighbours hold slices of one line, so that they read the state side by side.
uint ownColumn() { return placeInGrid(SLICES).x; }
uint ownSlice() { return placeInGrid(SLICES).y; }
uint ownFour(uint held) { return held * SLICES + ownSlice(); }

bool exists(uint column) { return GROUP_CHANNELS % COLUMNS == 0 || firstColumn + column < GROUP_CHANNELS; }
uint channelOf(uint column) { return group * GROUP_CHANNELS + min(firstColumn + column, GROUP_CHANNELS - 1); }
uint headOf(uint column) { return channelOf(column) / HEAD_CHANNELS; }

float optionalOne(Address array, uint index, uint type) { return type == ABSENT ? 0 : loadOne(array, index, type); }

// Past the end it loads the last token again, which costs less than a branch.
void fetchTile(uint first) {
    uint row = sequence.row, token = min(first + loadedToken(), sequence.end - 1);
    Address x = tokenAddress(p.x, p.xStrides, row, token, X_TYPE);
    Address dt = tokenAddress(p.dt, p.dtStrides, row, token, DT_TYPE);
    Address b = tokenAddress(p.b, p.bStrides, row, token, B_TYPE);
    Address c = tokenAddress(p.c, p.cStrides, row, token, C_TYPE);
    UNROLL for (uint i = 0; i < KEY_LOADS; i++) nextB[i] = fetchFour(b, group, loadedPlace(i), B_TYPE);
    UNROLL for (uint i = 0; i < KEY_LOADS; i++) nextC[i] = fetchFour(c, group, loadedPlace(i), C_TYPE);
    UNROLL for (uint i = 0; i < VALUE_LOADS; i++) nextX[i] = fetchOne(x, channelOf(loadedPlace(i)), X_TYPE);
    UNROLL for (uint i = 0; i < VALUE_LOADS; i++) nextDt[i] = fetchOne(dt, headOf(loadedPlace(i)), DT_TYPE);
}

float timeStepOf(float raw) {
    float dt = SOFTPLUS ? softplus(raw) : raw;
    return LIMITS && !isNaN(dt) ? clamp(dt, uintBitsToFloat(LEAST_DT), uintBitsToFloat(MOST_DT)) : dt;
}

void stageTile() {
    uint token = loadedToken();
    UNROLL for (uint i = 0; i < KEY_LOADS; i++) {
        if (FOURS % LOADERS != 0 && loadedPlace(i) >= FOURS) continue;
        keys[token][loadedPlace(i)] = widenFour(nextB[i], loadedPlace(i), B_TYPE);
        queries[token][loadedPlace(i)] = widenFour(nextC[i], loadedPlace(i), C_TYPE);
    }
    UNROLL for (uint i = 0; i < VALUE_LOADS; i++) {
        if (loadedPlace(i) >= COLUMNS) continue;
        float x = widen(nextX[i], X_TYPE), dt = timeStepOf(widen(nextDt[i], DT_TYPE) + ofHeads[i].y);
        inputs[token][loadedPlace(i)] = vec2(x * dt, DECAYS_EACH ? dt : decayOf(dt * ofHeads[i].x));
        if (D_TYPE != ABSENT) skips[token][loadedPlace(i)] = x * ofHeads[i].z;
    }
    barrier();
}

void advance(uint token) {
    vec2 given = inputs[token][ownColumn()];
    vec4 sums = vec4(D_TYPE != ABSENT && ownSlice() == 0 ? skips[token][ownColumn()] : 0, 0, 0, 0);
    UNROLL for (uint i = 0; i < HELD; i++) {
        vec4 decays = vec4(given.y), g = given.y * rates[i];
        if (DECAYS_EACH) decays = vec4(decayOf(g.x), decayOf(g.y), decayOf(g.z), decayOf(g.w));
        state[i] = fma(keys[token][ownFour(i)], vec4(given.x), state[i] * decays);
        sums = fma(queries[token][ownFour(i)], state[i], sums);
    }
    answers[token][ownColumn()][ownSlice()] = sumOf(sums);
}

void store(uint token, float value) {
    uint column = gl_LocalInvocationIndex % COLUMNS;
    Address y = resultAddress(p.y, sequence.row, token, GROUPS * GROUP_CHANNELS, Y_TYPE);
    if (exists(column)) storeOne(y, channelOf(column), Y_TYPE, value);
}

void storeTile(uint first, uint count) {
    barrier();
    UNROLL for (uint turn = 0; turn < TILE; turn += SLICES) {
        uint token = turn + gl_LocalInvocationIndex / COLUMNS;
        float sum = 0;
        UNROLL for (uint i = 0; i < SLICES; i++) {
            sum += answers[min(token, TILE - 1)][gl_LocalInvocationIndex % COLUMNS][i];
        }
        if (token < count) store(first + token, sum);
    }
}

void storeHeld(Address line, uint held) {
    uint four = ownFour(held);
    if (ALIGNED && 4 * four < DK) storeFour(line, four, F32, state[held]);
    UNROLL for (uint i = 0; i < 4; i++) {
        if (!ALIGNED && 4 * four + i < DK) storeOne(line, 4 * four + i, F32, state[held][i]);
    }
}

void main() {
    UNROLL for (uint i = 0; i < HELD; i++) state[i] = rates[i] = vec4(0);
    UNROLL for (uint i = 0; i < KEY_LOADS; i++) nextB[i] = nextC[i] = uvec4(0);
    UNROLL for (uint i = 0; i < VALUE_LOADS; i++) nextX[i] = nextDt[i] = 0;
    UNROLL for (uint i = 0; i < VALUE_LOADS; i++) ofHeads[i] = vec3(0);
    uint index = groupIndex();
    firstColumn = takeDigit(index, ceilDiv(GROUP_CHANNELS, COLUMNS)) * COLUMNS;
    group = takeDigit(index, GROUPS);
    if (index >= p.sequences) return;
    sequence = partOf(sequenceAt(index), p.first, p.last);
    for (uint i = gl_LocalInvocationIndex / COLUMNS; i < paddingOf(sequence); i += SLICES) {
        store(paddingToken(sequence, i), 0);
    }
    if (sequence.start == sequence.end) return;

    if (FETCHES_AHEAD) fetchTile(sequence.start);
    Address line = p.state + (uint64_t(index) * GROUPS * GROUP_CHANNELS + channelOf(ownColumn())) * DK * 4;
    UNROLL for (uint i = 0; i < HELD; i++) state[i] = widenFour(fetchFour(line, 0, ownFour(i), F32), ownFour(i), F32);
    UNROLL for (uint i = 0; i < HELD; i++) {
        if (!DECAYS_EACH) continue;
        rates[i] = widenFour(fetchFour(p.a, headOf(ownColumn()), ownFour(i), A_TYPE), ownFour(i), A_TYPE);
    }
    UNROLL for (uint i = 0; i < VALUE_LOADS; i++) {
        uint head = headOf(loadedPlace(i));
        float rate = DECAYS_EACH ? 0 : loadOne(p.a, head, A_TYPE);
        ofHeads[i] = vec3(rate, optionalOne(p.dtBias, head, DT_BIAS_TYPE), optionalOne(p.d, head, D_TYPE));
    }
    for (uint first = sequence.start; first < sequence.end; first += TILE) {
        uint count = min(sequence.end - first, TILE);
        if (!FETCHES_AHEAD) fetchTile(first);
        stageTile();
        if (FETCHES_AHEAD) fetchTile(first + TILE);
        for (uint token = 0; token < count; token++) advance(token);
        storeTile(first, count);
    }
    UNROLL for (uint i = 0; i < HELD; i++) if (exists(ownColumn())) storeHeld(line, i);
}
