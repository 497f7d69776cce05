#version 460
// Copies between strided arrays and converts the type. An invocation moves a run of elements along one axis, in whole
// pieces on each side that allows it. The host orders the four axes so that neighbouring invocations lie side by side
// in the other's memory.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "rowwise/piece_bits.glsl"

layout(constant_id = 1) const uint SOURCE_TYPE = F32;
layout(constant_id = 2) const uint TARGET_TYPE = F32;
layout(constant_id = 3) const uint RUN_AXIS = 0;
layout(constant_id = 4) const bool LOADS_PIECES = false;  // the runs are whole, of floats, contiguous and aligned
layout(constant_id = 5) const bool STORES_PIECES = false;
// With single elements on both sides, neighbouring invocations take those in turn.
const bool INTERLEAVES = !LOADS_PIECES && !STORES_PIECES && RUN_AXIS == 0;
// A transposing copy takes BAND places of the first axis through all of their runs, so that it fills whole cache lines.
layout(constant_id = 6) const uint BAND = 0;

layout(push_constant) uniform Arguments {
    Address source, target;
    uvec4 counts;                        // along RUN_AXIS, of runs
    ivec4 sourceStrides, targetStrides;  // in elements
    uint sourceLength, targetLength;     // along RUN_AXIS; the target's excess becomes zeros
} p;

Address moved(Address array, uint count, int stride, uint type) {
    return array + Address(int64_t(count) * stride * sizeOf(type));
}

void main() {
    uint index = groupIndex() * THREADS + gl_LocalInvocationIndex, step = INTERLEAVES ? p.counts[0] : 1;
    uvec4 place = uvec4(0);
    if (BAND > 0) {
        place[0] = takeDigit(index, max(BAND, 1));
        place[1] = takeDigit(index, p.counts[1]);
        place[0] += BAND * takeDigit(index, ceilDiv(p.counts[0], max(BAND, 1)));
    }
    UNROLL for (uint axis = BAND > 0 ? 2 : 0; axis < 4; axis++) place[axis] = takeDigit(index, p.counts[axis]);
    if (index != 0 || place[0] >= p.counts[0]) return;
    place[RUN_AXIS] *= INTERLEAVES ? 1 : 8;
    Address source = p.source, target = p.target;
    UNROLL for (uint axis = 0; axis < 4; axis++) {
        source = moved(source, place[axis], p.sourceStrides[axis], SOURCE_TYPE);
        target = moved(target, place[axis], p.targetStrides[axis], TARGET_TYPE);
    }

    uint first = place[RUN_AXIS], bits[8];
    DensePiece piece = LOADS_PIECES ? fetchDense(source, 0, SOURCE_TYPE) : ZERO_PIECE;
    if (LOADS_PIECES && STORES_PIECES && SOURCE_TYPE != TARGET_TYPE) {
        storeEight(target, 0, TARGET_TYPE, widenEight(piece, SOURCE_TYPE));
        return;
    }
    UNROLL for (uint i = 0; i < 8; i++) {
        Address from = moved(source, i * step, p.sourceStrides[RUN_AXIS], SOURCE_TYPE);
        if (LOADS_PIECES) bits[i] = bitsOfPiece(piece, i, SOURCE_TYPE);
        else bits[i] = first + i * step < p.sourceLength ? loadField(from, 0, sizeOf(SOURCE_TYPE)).x : 0;
        if (SOURCE_TYPE != TARGET_TYPE) bits[i] = narrow(widen(bits[i], SOURCE_TYPE), TARGET_TYPE);
    }
    if (STORES_PIECES) {
        if (!LOADS_PIECES) piece = pieceOfBits(bits, TARGET_TYPE);
        storeDense(target, piece, TARGET_TYPE);
        return;
    }
    UNROLL for (uint i = 0; i < 8; i++) {
        Address to = moved(target, i * step, p.targetStrides[RUN_AXIS], TARGET_TYPE);
        if (first + i * step < p.targetLength) storeField(to, 0, sizeOf(TARGET_TYPE), uvec4(bits[i]));
    }
}
