#version 460
// Lowers the logits of the tokens that a row has had. A workgroup does one row, whose result first holds the counts.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "rowwise/row_options.glsl"

layout(constant_id = 1) const uint TYPE = F32;

layout(push_constant) uniform Arguments {
    Address logits, result, history, repetitionPenalty, frequencyPenalty, presencePenalty;
    uint rows, words, rowStride, resultStride, tokens;
} p;

layout(buffer_reference, buffer_reference_align = 4) coherent buffer Counts { uint at[]; };

void main() {
    uint row = groupIndex(), me = gl_LocalInvocationIndex;
    if (row >= p.rows) return;
    Counts counts = Counts(rowAddress(p.result, row, p.resultStride, F32));
    for (uint word = me; word < p.words; word += THREADS) counts.at[word] = 0;
    memoryBarrierBuffer();
    barrier();
    for (uint i = me; i < p.tokens; i += THREADS) {
        uint word = Words(rowAddress(p.history, row, p.tokens, I32)).at[i];
        if (word < p.words) atomicAdd(counts.at[word], 1);
    }
    memoryBarrierBuffer();
    barrier();
    float repetition = floatOption(p.repetitionPenalty, 0);
    float frequency = floatOption(p.frequencyPenalty, 1), presence = floatOption(p.presencePenalty, 2);
    for (uint word = me; word < p.words; word += THREADS) {
        float logit = loadOne(rowAddress(p.logits, row, p.rowStride, TYPE), word, TYPE);
        uint count = counts.at[word];
        if (count > 0) logit = (logit > 0 ? logit / repetition : logit * repetition) - (count * frequency + presence);
        counts.at[word] = floatBitsToUint(logit);
    }
}
