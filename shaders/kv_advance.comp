#version 460
// Follows kv_append.comp: advances each sequence's length, or tells the host that it had too little room.
#include "lib/common.glsl"

layout(push_constant) uniform Arguments {
    Address lengths, overflowed;
    uint batches, tokens, capacity;
} p;

void main() {
    uint batch = groupIndex() * THREADS + gl_LocalInvocationIndex;
    if (batch >= p.batches) return;
    uint filled = WordsOut(p.lengths).at[batch];
    if (filled > p.capacity - p.tokens) WordsOut(p.overflowed).at[0] = p.capacity;
    else WordsOut(p.lengths).at[batch] = filled + p.tokens;
}
