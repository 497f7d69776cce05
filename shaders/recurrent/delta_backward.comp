#version 460
// One of the four scans of the gated delta rule's backward pass, which _ops/delta_backward.py explains. All arrays are
// contiguous float32, `[batch, tokens, HEADS, ...]`. a, b and c have an element for each of a line's, and x, z and the
// results one for each line. For a line L of the state, a token does:
//
//     forwards:   L *= decay;  y = b . L;  second = a . L;  L += c * z
//     REVERSED:   y = b . L;  L += c * z + a * x;  L *= decay
//
// With FEEDS_BACK, b * beta * (z - y) takes the place of c * z.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "recurrent/gates.glsl"
#include "recurrent/scan.glsl"

layout(push_constant) uniform Arguments {
    Address a, b, c, x, z, g, beta, state, y, second, bounds;
    uint sequences, tokens, first, last;
} p;

#include "recurrent/sequences.glsl"

layout(constant_id = 3) const uint HEADS = 1;
layout(constant_id = 4) const bool REVERSED = false;
layout(constant_id = 6) const uint LINES = 128;
layout(constant_id = 10) const bool FEEDS_BACK = false;
const bool HAS_A = REVERSED || !FEEDS_BACK, HAS_SECOND = !REVERSED && !FEEDS_BACK;

// a and b are in scan.glsl's `queries` and `keys`.
shared vec4 changes[TILE][FOURS];
shared vec2 factors[TILE][COLUMNS];  // x and z
shared vec2 gates[TILE];             // the decay, and beta
shared vec2 sums[TILE][SLICES][COLUMNS];

uint batch = 0, head = 0, firstLine = 0;
vec4 state[HELD];
uvec4 nextA[KEY_LOADS], nextB[KEY_LOADS], nextC[KEY_LOADS];
vec2 nextFactors[VALUE_LOADS], nextGates = vec2(0);

uint ownSlice() { return gl_LocalInvocationIndex / COLUMNS; }
uint ownColumn() { return gl_LocalInvocationIndex % COLUMNS; }

Address tokenIn(Address array, uint turn, uint width) {
    return resultAddress(array, batch, REVERSED ? p.tokens - 1 - turn : turn, HEADS * width, F32);
}

// Past the end it loads the last token again.
void fetchTile(uint first) {
    uint turn = min(first + loadedToken(), p.last - 1);
    UNROLL for (uint i = 0; i < KEY_LOADS; i++) {
        nextA[i] = HAS_A ? fetchFour(tokenIn(p.a, turn, DK), head, loadedPlace(i), F32) : uvec4(0);
        nextB[i] = fetchFour(tokenIn(p.b, turn, DK), head, loadedPlace(i), F32);
        nextC[i] = FEEDS_BACK ? uvec4(0) : fetchFour(tokenIn(p.c, turn, DK), head, loadedPlace(i), F32);
    }
    UNROLL for (uint i = 0; i < VALUE_LOADS; i++) {
        uint at = head * LINES + min(firstLine + loadedPlace(i), LINES - 1);
        nextFactors[i].x = REVERSED ? loadOne(tokenIn(p.x, turn, LINES), at, F32) : 0;
        nextFactors[i].y = loadOne(tokenIn(p.z, turn, LINES), at, F32);
    }
    nextGates = vec2(loadOne(tokenIn(p.g, turn, 1), head, F32), loadOne(tokenIn(p.beta, turn, 1), head, F32));
}

void stageTile() {
    uint token = loadedToken();
    barrier();
    UNROLL for (uint i = 0; i < KEY_LOADS; i++) {
        uint four = loadedPlace(i);
        if (FOURS % LOADERS != 0 && four >= FOURS) continue;
        if (HAS_A) queries[token][four] = widenFour(nextA[i], four, F32);
        keys[token][four] = widenFour(nextB[i], four, F32);
        if (!FEEDS_BACK) changes[token][four] = widenFour(nextC[i], four, F32);
    }
    UNROLL for (uint i = 0; i < VALUE_LOADS; i++) {
        if (loadedPlace(i) < COLUMNS) factors[token][loadedPlace(i)] = nextFactors[i];
    }
    if (loadedPlace(0) == 0) gates[token] = vec2(decayOf(nextGates.x), nextGates.y);
    barrier();
}

vec2 totalsOf(uint token) {
    vec2 totals = vec2(0);
    UNROLL for (uint i = 0; i < SLICES; i++) totals += sums[token][i][ownColumn()];
    return totals;
}

void advance(uint token) {
    uint slice = ownSlice();
    vec2 own = factors[token][ownColumn()], gate = gates[token];
    vec4 read = vec4(0), readSecond = vec4(0);
    UNROLL for (uint i = 0; i < HELD; i++) {
        uint four = i * SLICES + slice;
        if (!REVERSED) state[i] *= gate.x;
        read = fma(keys[token][four], state[i], read);
        if (HAS_SECOND) readSecond = fma(queries[token][four], state[i], readSecond);
    }
    sums[token][slice][ownColumn()] = vec2(sumOf(read), sumOf(readSecond));
    if (FEEDS_BACK) {
        barrier();
        own.y = gate.y * (own.y - totalsOf(token).x);
    }
    UNROLL for (uint i = 0; i < HELD; i++) {
        uint four = i * SLICES + slice;
        state[i] = fma(FEEDS_BACK ? keys[token][four] : changes[token][four], own.yyyy, state[i]);
        if (REVERSED) state[i] = fma(queries[token][four], own.xxxx, state[i]) * gate.x;
    }
}

void storeTile(uint first, uint count) {
    barrier();
    uint line = firstLine + ownColumn();
    for (uint token = ownSlice(); token < count && line < LINES; token += SLICES) {
        vec2 totals = totalsOf(token);
        storeOne(tokenIn(p.y, first + token, LINES), head * LINES + line, F32, totals.x);
        if (HAS_SECOND) storeOne(tokenIn(p.second, first + token, LINES), head * LINES + line, F32, totals.y);
    }
}

uint placeInLine(uint held) { return 4 * (held / 4 * SLICES + ownSlice()) + held % 4; }

bool isInState(uint held) { return placeInLine(held) < DK && firstLine + ownColumn() < LINES; }

void main() {
    UNROLL for (uint i = 0; i < HELD; i++) state[i] = vec4(0);
    batch = groupIndex();
    firstLine = takeDigit(batch, ceilDiv(LINES, COLUMNS)) * COLUMNS;
    head = takeDigit(batch, HEADS);
    bool exists = batch < p.sequences;
    batch = min(batch, p.sequences - 1);
    fetchTile(p.first);
    if (!exists) return;

    // A line is a column of its head's matrix.
    WordsOut line = WordsOut(rowAddress(p.state, batch * HEADS + head, DK * LINES, F32) + 4 * (firstLine + ownColumn()));
    UNROLL for (uint i = 0; i < 4 * HELD; i++) {
        if (isInState(i)) state[i / 4][i % 4] = uintBitsToFloat(line.at[placeInLine(i) * LINES]);
    }
    for (uint first = p.first; first < p.last; first += TILE) {
        uint count = min(p.last - first, TILE);
        if (!FETCHES_AHEAD) fetchTile(first);
        stageTile();
        if (FETCHES_AHEAD) fetchTile(first + TILE);
        for (uint token = 0; token < count; token++) advance(token);
        storeTile(first, count);
    }
    UNROLL for (uint i = 0; i < 4 * HELD; i++) {
        if (isInState(i)) line.at[placeInLine(i) * LINES] = floatBitsToUint(state[i / 4][i % 4]);
    }
}
