#version 460
// Copies between strided arrays and converts the type. An invocation moves a run of elements along the
// target's innermost axis. The host orders the four axes so that neighbouring invocations read neighbouring memory.
#include "lib/common.glsl"
#include "lib/elements.glsl"

layout(constant_id = 1) const uint SOURCE_TYPE = F32;
layout(constant_id = 2) const uint TARGET_TYPE = F32;
layout(constant_id = 3) const uint RUN_AXIS = 0;
layout(constant_id = 4) const bool ALIGNED = false;  // whole runs of floats, contiguous and aligned on both sides
// Where only the target is so, its pieces are still stored whole. Two of them fill a sector of the cache.
layout(constant_id = 5) const uint PACKED_PIECES = 0;
const uint RUN = PACKED_PIECES > 1 ? 8 * PACKED_PIECES : 8;

layout(push_constant) uniform Arguments {
    Address source, target;
    uvec4 counts;                        // along RUN_AXIS, of runs
    ivec4 sourceStrides, targetStrides;  // in elements
    uint sourceLength, targetLength;     // along RUN_AXIS; the target's excess becomes zeros
} p;

void main() {
    uint index = groupIndex() * THREADS + gl_LocalInvocationIndex, first;
    Address source = p.source, target = p.target;
    UNROLL for (uint axis = 0; axis < 4; axis++) {
        uint position = index % p.counts[axis] * (axis == RUN_AXIS ? RUN : 1);
        index /= p.counts[axis];
        if (axis == RUN_AXIS) first = position;
        source += Address(int64_t(position) * p.sourceStrides[axis] * sizeOf(SOURCE_TYPE));
        target += Address(int64_t(position) * p.targetStrides[axis] * sizeOf(TARGET_TYPE));
    }
    if (index != 0) return;

    if (ALIGNED) {
        DensePiece bits = fetchDense(source, 0, SOURCE_TYPE);
        if (SOURCE_TYPE != TARGET_TYPE) {
            storeEight(target, 0, TARGET_TYPE, widenEight(bits, SOURCE_TYPE));
        } else {
            Words4Out(target).at[0] = bits.front;
            if (SOURCE_TYPE == F32) Words4Out(target).at[1] = bits.back;
        }
        return;
    }
    uint bits[RUN];
    UNROLL for (int i = 0; i < RUN; i++) {
        Address from = source + Address(int64_t(i) * p.sourceStrides[RUN_AXIS] * sizeOf(SOURCE_TYPE));
        bits[i] = first + i < p.sourceLength ? loadField(from, 0, sizeOf(SOURCE_TYPE)).x : 0;
        if (SOURCE_TYPE != TARGET_TYPE) bits[i] = narrow(widen(bits[i], SOURCE_TYPE), TARGET_TYPE);
    }
    if (PACKED_PIECES > 0) {
        uint elements = 16 / sizeOf(TARGET_TYPE);  // in a vector
        UNROLL for (uint at = 0; at < RUN; at += elements) {
            uvec4 words;
            UNROLL for (uint i = 0; i < 4; i++)
                words[i] = TARGET_TYPE == F32 ? bits[at + i] : bits[(at + 2 * i) % RUN] | bits[(at + 2 * i + 1) % RUN] << 16;
            if (first + at < p.targetLength) Words4Out(target).at[at / elements] = words;
        }
        return;
    }
    UNROLL for (int i = 0; i < 8; i++) {
        Address to = target + Address(int64_t(i) * p.targetStrides[RUN_AXIS] * sizeOf(TARGET_TYPE));
        if (first + i < p.targetLength) storeField(to, 0, sizeOf(TARGET_TYPE), uvec4(bits[i]));
    }
}
