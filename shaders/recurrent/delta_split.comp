#version 460
// Scales a chunk's keys and queries to like lengths, and writes them as a stack (chunks.glsl). A workgroup takes one key
// head, and eight lanes a token.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "recurrent/gates.glsl"

layout(push_constant) uniform Arguments {
    Address q, k, bounds, keys;
    Address lengths;  // [chunks, KEY_HEADS, CHUNK]: what each key and scaled query is, in units of its row in the stack
    ivec2 qStrides, kStrides;
    uint sequences, tokens, first, last;
    float scale;
} p;

#include "recurrent/chunks.glsl"

layout(constant_id = 9) const bool NORMALIZES = false;
layout(constant_id = 10) const uint Q_TYPE = F32;
layout(constant_id = 11) const uint K_TYPE = F32;

const uint LANES = 8, PIECES = DK / 8, HELD = (PIECES + LANES - 1) / LANES;

float squaresOf(Eight values) { return addProducts(values[0], values[0], dot(values[1], values[1])); }

void main() {
    uint stack = groupIndex(), head = stack % KEY_HEADS;
    Chunk chunk = chunkAt(stack / KEY_HEADS);
    if (chunk.count == 0) return;
    uint me = gl_SubgroupID * gl_SubgroupSize + gl_SubgroupInvocationID, token = me / LANES, lane = me % LANES;
    Address kRow = tokenAddress(p.k, p.kStrides, chunk.row, chunk.first + min(token, chunk.count - 1), K_TYPE);
    Address qRow = tokenAddress(p.q, p.qStrides, chunk.row, chunk.first + min(token, chunk.count - 1), Q_TYPE);
    Eight k[HELD], q[HELD];
    UNROLL for (uint i = 0; i < HELD; i++) {
        k[i] = loadEight(kRow, head * PIECES + min(lane + i * LANES, PIECES - 1), K_TYPE);
        q[i] = loadEight(qRow, head * PIECES + min(lane + i * LANES, PIECES - 1), Q_TYPE);
    }
    vec2 squares = vec2(0);
    UNROLL for (uint i = 0; i < HELD; i++) {
        if (lane + i * LANES < PIECES) squares += vec2(squaresOf(k[i]), squaresOf(q[i]));
    }
    UNROLL for (uint bit = 1; bit < LANES; bit *= 2) squares += subgroupShuffleXor(squares, bit);

    // Powers of two, which round nothing. Each length comes to between a third of UNIT and UNIT.
    uvec2 powers = (floatBitsToUint(max(squares, 1e-36)) >> 23) / 2 + 65;
    vec2 lengths = uintBitsToFloat(powers << 23), gains = UNIT * uintBitsToFloat((254 - powers) << 23);
    if (NORMALIZES) lengths *= inversesqrt(squares + NORM_EPS);
    UNROLL for (uint i = 0; i < HELD; i++) {
        if (lane + i * LANES >= PIECES) continue;
        storeInStack(stackAt(p.keys, stack, DK), DK, token, lane + i * LANES, k[i] * gains.x);
        storeInStack(stackAt(p.keys, stack, DK), DK, CHUNK + token, lane + i * LANES, q[i] * gains.y);
    }
    // Past the end are copies of the last token, which count for nothing.
    lengths = token < chunk.count ? lengths * vec2(1, p.scale) / UNIT : vec2(0);
    if (lane == 0) Words2Out(rowAddress(p.lengths, stack, 2 * CHUNK, F32)).at[token] = floatBitsToUint(lengths);
}
