#version 460
// Finds a chunk's CHANGES and ANSWERS (chunks.glsl). A workgroup of four subgroups takes one value head. The matrix units
// give the keys' and queries' products with the keys, and then an invocation solves for one column, in float32.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"
#include "recurrent/gates.glsl"

layout(push_constant) uniform Arguments {
    Address g, beta, bounds, keys, lengths, solved;
    // [chunks, VALUE_HEADS, 2 * CHUNK]: what undoes the scaling of a row of `keys`, with its d; the same for `solved`;
    // and the whole chunk's decay
    Address factors;
    ivec2 gStrides, betaStrides;
    uint sequences, tokens, first, last;
} p;

#include "recurrent/chunks.glsl"

layout(constant_id = 9) const uint G_TYPE = F32;
layout(constant_id = 10) const uint BETA_TYPE = F32;

const uint FOURS = CHUNK / 4, PITCH = FOURS + 1;

shared vec4 dots[2 * CHUNK * PITCH];  // and then the solution
shared vec4 gates[CHUNK];  // the key's and the query's lengths, the decay, and beta
shared vec2 decays[CHUNK];  // up to a token, and after it
shared float peaks[CHUNK];

// Of this invocation's token: its share in what each token writes, and in each answer.
vec4 written[FOURS], answers[FOURS];

#define OWN_COLUMN(row) dots[(row) * PITCH + gl_LocalInvocationIndex / 4][gl_LocalInvocationIndex % 4]

void multiply(Address keys, uint row, uint column) {
    MatrixSums large = MatrixSums(0), small = MatrixSums(0);
    UNROLL for (uint depth = 0; depth < DK; depth += SHAPE_K) {
        MatrixX aHigh, aLow;
        MatrixW bHigh, bLow;
        LOAD_FROM_STACK(aHigh, aLow, keys, DK, row, depth, BY_ROWS);
        LOAD_FROM_STACK(bHigh, bLow, keys, DK, column, depth, BY_COLUMNS);
        ADD_PRODUCT(large, small, aHigh, aLow, bHigh, bLow);
    }
    coopMatStore(JOINED(large, small), dots, row * PITCH + column / 4, PITCH, BY_ROWS);
}

// Decays are multiplied up. Differences of summed logarithms would lose the digits of a slow one after a fast one.
void weighColumn() {
    uint me = gl_LocalInvocationIndex;
    float before = 1, since = 1, length = gates[me].x;
    UNROLL for (uint i = 0; i < CHUNK; i++) {
        vec4 gate = gates[i];
        before *= i <= me ? gate.z : 1;
        since *= i > me ? gate.z : 1;
        OWN_COLUMN(i) = i > me ? OWN_COLUMN(i) * length * gate.x * since : 0;
        OWN_COLUMN(CHUNK + i) = i >= me ? OWN_COLUMN(CHUNK + i) * length * gate.y * since : 0;
    }
    decays[me] = vec2(before, since);
}

float timesWritten(uint row, uint token) {
    vec4 sums = vec4(0);
    UNROLL for (uint i = 0; i < FOURS; i++) if (4 * i <= token) sums = fma(dots[row * PITCH + i], written[i], sums);
    return sumOf(sums);
}

void solveFor(uint token) {
    written[token / 4][token % 4] = gates[token].w * (float(token == gl_LocalInvocationIndex) - timesWritten(token, token));
    answers[token / 4][token % 4] = timesWritten(CHUNK + token, token);
}

void shareColumn() {
    float peak = 0;
    UNROLL for (uint i = 0; i < CHUNK; i++) {
        float change = written[i / 4][i % 4] * gates[i].x * decays[i].y;
        peak = max(peak, abs(change));
        OWN_COLUMN(i) = change;
        OWN_COLUMN(CHUNK + i) = answers[i / 4][i % 4];
    }
    peaks[gl_LocalInvocationIndex] = peak;
}

// The rows of CHANGES are summed over later, so they share one scale.
void storeRow(uint stack, uint row) {
    float peak = 0;
    UNROLL for (uint i = 0; i < CHUNK; i++) peak = max(peak, row < CHUNK ? peaks[i] : abs(dots[row * PITCH + i / 4][i % 4]));
    float gain = gainOf(exponentOf(peak));
    UNROLL for (uint i = 0; i < CHUNK / 8; i++) {
        Eight values = Eight(dots[row * PITCH + 2 * i], dots[row * PITCH + 2 * i + 1]);
        storeInStack(stackAt(p.solved, stack, CHUNK), CHUNK, row, i, values * gain);
    }
    float length = row < CHUNK ? gates[row % CHUNK].x : gates[row % CHUNK].y;
    vec4 factors = vec4(length * decays[row % CHUNK].x, powerOfTwo(shiftOf(exponentOf(peak))), decays[CHUNK - 1].x, 0);
    storeFour(rowAddress(p.factors, stack, 8 * CHUNK, F32), row, F32, factors);
}

void main() {
    UNROLL for (uint i = 0; i < FOURS; i++) written[i] = answers[i] = vec4(0);
    uint me = gl_LocalInvocationIndex, stack = groupIndex(), head = stack % VALUE_HEADS;
    Chunk chunk = chunkAt(stack / VALUE_HEADS);
    if (chunk.count == 0) return;
    uint keyStack = stack / (VALUE_HEADS / KEY_HEADS), token = chunk.first + min(me, chunk.count - 1);
    float g = loadOne(tokenAddress(p.g, p.gStrides, chunk.row, token, G_TYPE), head, G_TYPE);
    float beta = loadOne(tokenAddress(p.beta, p.betaStrides, chunk.row, token, BETA_TYPE), head, BETA_TYPE);
    vec2 lengths = uintBitsToFloat(Words2(rowAddress(p.lengths, keyStack, 2 * CHUNK, F32)).at[me % CHUNK]);
    UNROLL for (uint column = 0; column < CHUNK; column += SHAPE_N) {
        multiply(stackAt(p.keys, keyStack, DK), gl_SubgroupID * SHAPE_M, column);
    }
    if (me < CHUNK) gates[me] = vec4(lengths, me < chunk.count ? vec2(decayOf(g), beta) : vec2(1, 0));
    barrier();
    if (me < CHUNK) weighColumn();
    barrier();
    if (me < CHUNK) {
        EACH_OF_32(each, CHUNK, solveFor(each % CHUNK))
    }
    barrier();
    if (me < CHUNK) shareColumn();
    barrier();
    if (me < 2 * CHUNK) storeRow(stack, me);
}
