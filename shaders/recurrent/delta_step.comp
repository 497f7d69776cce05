#version 460
// One token of a whole delta-rule layer: the convolution, the gates, the rule and the gated norm. A workgroup takes one
// value head, and an invocation four columns of ROWS rows of its state. The time goes on waiting, so every load starts
// at once, and both products use the old state: the new one's answer follows from them and from q . k.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "recurrent/gates.glsl"

layout(push_constant) uniform Arguments {
    Address x, z, a, b, convWeight, convBias, rate, dtBias, normWeight, convState, state, y, lengths;
    Address table;  // a counter for each key head of each sequence: zeros, and so again afterwards
    uint sequences;
    float scale, eps;
} p;

layout(buffer_reference, buffer_reference_align = 4) coherent buffer Counters { uint at[]; };

layout(constant_id = 1) const bool HAS_LENGTHS = false;
layout(constant_id = 2) const bool TRANSPOSES_HEADS = false;
layout(constant_id = 3) const uint KEY_HEADS = 1;
layout(constant_id = 4) const uint VALUE_HEADS = 1;
layout(constant_id = 5) const uint DK = 128;
layout(constant_id = 6) const uint DV = 128;  // a multiple of 4
layout(constant_id = 7) const uint SLICES = 16;  // divides DK
layout(constant_id = 8) const uint TURNS = 1;  // of an invocation, over the head's channels
layout(constant_id = 9) const uint TAPS = 4;
layout(constant_id = 10) const uint KEPT = 4;  // inputs in the convolution's state
layout(constant_id = 11) const uint X_TYPE = F32;
layout(constant_id = 12) const uint Z_TYPE = F32;
layout(constant_id = 13) const uint A_TYPE = F32;
layout(constant_id = 14) const uint B_TYPE = F32;
layout(constant_id = 15) const uint CONV_WEIGHT_TYPE = F32;
layout(constant_id = 16) const uint CONV_BIAS_TYPE = ABSENT;
layout(constant_id = 17) const uint RATE_TYPE = F32;
layout(constant_id = 18) const uint DT_BIAS_TYPE = F32;
layout(constant_id = 19) const uint NORM_WEIGHT_TYPE = F32;
layout(constant_id = 20) const uint Y_TYPE = F32;
// Between sequences, in elements. They are constants because the push constants are full.
layout(constant_id = 21) const uint X_STRIDE = 0;
layout(constant_id = 22) const uint Z_STRIDE = 0;
layout(constant_id = 23) const uint A_STRIDE = 0;
layout(constant_id = 24) const uint B_STRIDE = 0;

const uint GROUP = VALUE_HEADS / KEY_HEADS, ROWS = DK / SLICES, FOURS = DV / 4;
const uint HEAD_CHANNELS = 2 * DK + DV, CHANNELS = 2 * KEY_HEADS * DK + VALUE_HEADS * DV;

shared float mixed[HEAD_CHANNELS];  // q, k and v
shared vec4 recalled[SLICES][FOURS], answered[SLICES][FOURS];
shared vec3 dots[SLICES];  // q . q, k . k and q . k
shared vec4 changes[FOURS], answers[FOURS];
shared bool isLast;

uint sequence = 0, head = 0;

uint ownPlace(uint turn) { return gl_LocalInvocationIndex + turn * THREADS; }

uint channelOf(uint place) {
    if (place < 2 * DK) return (place / DK * KEY_HEADS + head / GROUP) * DK + place % DK;
    return 2 * KEY_HEADS * DK + head * DV + min(place - 2 * DK, DV - 1);
}

WordsOut keptOf(uint channel) { return WordsOut(p.convState + (uint64_t(sequence) * CHANNELS + channel) * KEPT * 4); }

float ofToken(Address array, uint stride, uint index, uint type) {
    return loadOne(rowAddress(array, sequence, stride, type), index, type);
}

void store(float value) {
    uint place = TRANSPOSES_HEADS ? head % GROUP * KEY_HEADS + head / GROUP : head;
    storeOne(rowAddress(p.y, sequence * VALUE_HEADS + place, DV, Y_TYPE), gl_LocalInvocationIndex, Y_TYPE, value);
}

// The heads of a group all read their key head's past inputs, so only the last to have done so may replace them.
bool arrive() {
    uint counter = sequence * KEY_HEADS + head / GROUP;
    if (atomicAdd(Counters(p.table).at[counter], 1) + 1 < GROUP) return false;
    Counters(p.table).at[counter] = 0;
    return true;
}

void main() {
    sequence = groupIndex();
    head = takeDigit(sequence, VALUE_HEADS);
    if (sequence >= p.sequences) return;
    uint me = gl_LocalInvocationIndex, column = min(me, DV - 1), four = me % FOURS, slice = min(me / FOURS, SLICES - 1);
    if (HAS_LENGTHS) {
        if (int(Words(p.lengths).at[sequence]) <= 0) {
            if (me < DV) store(0);
            return;
        }
    }

    float inputs[TURNS][KEPT + 1], weights[TURNS][TAPS], biases[TURNS];
    UNROLL for (uint turn = 0; turn < TURNS; turn++) {
        uint channel = channelOf(ownPlace(turn));
        inputs[turn][KEPT] = ofToken(p.x, X_STRIDE, channel, X_TYPE);
        UNROLL for (uint i = 0; i < KEPT; i++) inputs[turn][i] = uintBitsToFloat(keptOf(channel).at[i]);
        UNROLL for (uint i = 0; i < TAPS; i++) {
            weights[turn][i] = loadOne(p.convWeight, channel * TAPS + i, CONV_WEIGHT_TYPE);
        }
        biases[turn] = CONV_BIAS_TYPE == ABSENT ? 0 : loadOne(p.convBias, channel, CONV_BIAS_TYPE);
    }
    float a = ofToken(p.a, A_STRIDE, head, A_TYPE), b = ofToken(p.b, B_STRIDE, head, B_TYPE);
    float rate = loadOne(p.rate, head, RATE_TYPE), dtBias = loadOne(p.dtBias, head, DT_BIAS_TYPE);
    float z = ofToken(p.z, Z_STRIDE, head * DV + column, Z_TYPE), gain = loadOne(p.normWeight, column, NORM_WEIGHT_TYPE);
    Address matrix = rowAddress(p.state, sequence * VALUE_HEADS + head, DK * DV, F32);
    Words4Out rows = Words4Out(matrix + 16 * (slice * ROWS * FOURS + four));
    vec4 state[ROWS];
    UNROLL for (uint i = 0; i < ROWS; i++) state[i] = uintBitsToFloat(rows.at[i * FOURS]);

    UNROLL for (uint turn = 0; turn < TURNS; turn++) {
        float sum = biases[turn];
        UNROLL for (uint i = 0; i < TAPS; i++) sum = fma(weights[turn][i], inputs[turn][KEPT + 1 - TAPS + i], sum);
        if (ownPlace(turn) < HEAD_CHANNELS) mixed[ownPlace(turn)] = silu(sum);
    }
    float decay = decayOf(rate * softplus(a + dtBias)), beta = sigmoid(b);
    gain *= silu(z);
    barrier();

    bool hasArrivedLast = GROUP == 1, holdsState = me < SLICES * FOURS;
    if (GROUP > 1 && me == THREADS - 1) hasArrivedLast = arrive();
    vec4 recall = vec4(0), answer = vec4(0);
    vec3 own = vec3(0);
    UNROLL for (uint i = 0; i < ROWS; i++) {
        float q = mixed[slice * ROWS + i], k = mixed[DK + slice * ROWS + i];
        recall = fma(vec4(k), state[i], recall);
        answer = fma(vec4(q), state[i], answer);
        own = fma(vec3(q, k, q), vec3(q, k, k), own);
    }
    if (holdsState) {
        recalled[slice][four] = recall;
        answered[slice][four] = answer;
        if (four == 0) dots[slice] = own;
    }
    barrier();

    float y = 0;
    if (me < DV) {
        vec2 sums = vec2(0);
        vec3 total = vec3(0);
        UNROLL for (uint i = 0; i < SLICES; i++) {
            sums += vec2(answered[i][me / 4][me % 4], recalled[i][me / 4][me % 4]);
            total += dots[i];
        }
        vec2 factors = inversesqrt(total.xy + NORM_EPS);
        float change = factors.y * beta * (mixed[2 * DK + me] - decay * factors.y * sums.y);
        y = p.scale * factors.x * fma(total.z, change, decay * sums.x);
        changes[me / 4][me % 4] = change;
        answers[me / 4][me % 4] = y;
    }
    if (me == THREADS - 1) isLast = hasArrivedLast;
    barrier();

    vec4 change = changes[four];
    UNROLL for (uint i = 0; i < ROWS; i++) {
        vec4 row = fma(vec4(mixed[DK + slice * ROWS + i]), change, state[i] * decay);
        if (holdsState) rows.at[i * FOURS] = floatBitsToUint(row);
    }
    UNROLL for (uint turn = 0; turn < TURNS; turn++) {
        uint place = ownPlace(turn);
        if (place >= HEAD_CHANNELS || (place < 2 * DK && !isLast)) continue;
        UNROLL for (uint i = 0; i < KEPT; i++) keptOf(channelOf(place)).at[i] = floatBitsToUint(inputs[turn][i + 1]);
    }
    if (me < DV) {
        vec4 squares = vec4(0);
        UNROLL for (uint i = 0; i < FOURS; i++) squares = fma(answers[i], answers[i], squares);
        store(y * inversesqrt(sumOf(squares) / DV + p.eps) * gain);
    }
}
