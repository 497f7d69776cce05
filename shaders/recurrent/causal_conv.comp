#version 460
// Convolves each channel with its own taps. An invocation takes one channel, and one of a sequence's `p.shares`.
// Only the first share reaches back into the state, so it can write the new state too, with no race.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "recurrent/gates.glsl"

layout(push_constant) uniform Arguments {
    Address x, weight, bias, state, y, bounds;
    ivec2 xStrides;
    int channelStride;
    uint sequences, tokens, channels, shares;
} p;

#include "recurrent/sequences.glsl"

layout(constant_id = 3) const uint TAPS = 4;
layout(constant_id = 4) const uint KEPT = 4;  // inputs in the state
layout(constant_id = 5) const uint RUN = 8;  // tokens that are loaded together
layout(constant_id = 6) const bool SILU = false;
layout(constant_id = 7) const uint X_TYPE = F32;
layout(constant_id = 8) const uint WEIGHT_TYPE = F32;
layout(constant_id = 9) const uint BIAS_TYPE = ABSENT;
layout(constant_id = 10) const uint Y_TYPE = F32;
const uint PAST = TAPS - 1;

Sequence sequence = Sequence(0, 0, 0, 0, 0);
uint channel = 0;
Address state = 0;

// Input `at` of the sequence, where -1 is the newest in the state.
float inputAt(int at) {
    Address x = p.x + Address(int64_t(channel) * p.channelStride * sizeOf(X_TYPE));
    x = tokenAddress(x, p.xStrides, sequence.row, sequence.start + max(at, 0), X_TYPE);
    return at < 0 ? uintBitsToFloat(WordsOut(state).at[KEPT + at]) : loadOne(x, 0, X_TYPE);
}

void store(uint token, float value) {
    storeOne(resultAddress(p.y, sequence.row, token, p.channels, Y_TYPE), channel, Y_TYPE, value);
}

void convolve(uint first, uint end) {
    float weights[TAPS], inputs[PAST + RUN];
    float bias = BIAS_TYPE == ABSENT ? 0 : loadOne(p.bias, channel, BIAS_TYPE);
    UNROLL for (uint i = 0; i < TAPS; i++) weights[i] = loadOne(p.weight, channel * TAPS + i, WEIGHT_TYPE);
    UNROLL for (uint i = 0; i < PAST; i++) inputs[i] = inputAt(int(first + i - PAST));
    for (; first < end; first += RUN) {
        UNROLL for (uint i = 0; i < RUN; i++) inputs[PAST + i] = inputAt(max(int(min(first + i, end - 1)), 0));
        UNROLL for (uint i = 0; i < RUN; i++) {
            float sum = bias;
            UNROLL for (uint tap = 0; tap < TAPS; tap++) sum = fma(weights[tap], inputs[i + tap], sum);
            if (first + i < end) store(sequence.start + first + i, SILU ? silu(sum) : sum);
        }
        UNROLL for (uint i = 0; i < PAST; i++) inputs[i] = inputs[RUN + i];
    }
}

void main() {
    uint index = groupIndex();
    channel = takeDigit(index, ceilDiv(p.channels, THREADS)) * THREADS + gl_LocalInvocationIndex;
    uint share = takeDigit(index, p.shares);
    if (channel >= p.channels || index >= p.sequences) return;
    sequence = sequenceAt(index);
    state = p.state + (uint64_t(index) * p.channels + channel) * KEPT * 4;
    for (uint i = share; i < paddingOf(sequence); i += p.shares) store(paddingToken(sequence, i), 0);

    uint count = sequence.end - sequence.start, each = ceilDiv(max(ceilDiv(count, p.shares), PAST), RUN) * RUN;
    if (share * each >= count) return;
    float kept[KEPT + 1];  // an array cannot be empty
    UNROLL for (uint i = 0; i < KEPT; i++) kept[i] = share == 0 ? inputAt(int(count + i - KEPT)) : 0;
    convolve(share * each, min(share * each + each, count));
    if (share == 0) {
        UNROLL for (uint i = 0; i < KEPT; i++) WordsOut(state).at[i] = floatBitsToUint(kept[i]);
    }
}
