#version 460
// Follows kv_append.comp: advances each sequence's length, or tells the host that it had too little room.
#include "lib/common.glsl"

layout(push_constant) uniform Arguments {
    Address lengths, overflowed;
    uint batches, tokens, capacity;
} p;

#include "attention/kv_lengths.glsl"

void main() {
    uint batch = groupIndex() * THREADS + gl_LocalInvocationIndex;
    if (batch < p.batches) advance(batch, lengthOf(batch), p.tokens);
}
