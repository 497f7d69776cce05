#version 460
// The pass before attention with a mask. For each tile of rows it finds the keys that any of them sees, so that the
// others are skipped, and a run of keys for which the mask changes nothing, and so need not be read.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "general/values.glsl"

layout(constant_id = 1) const uint MASK_TYPE = BOOL;
layout(constant_id = 2) const uint ACCESS = STRIDED;

layout(push_constant) uniform Arguments {
    Address mask, ranges;  // ranges: [batches, tiles], each the first and end of the seen keys, and of the plain ones
    uint batchStride, queryStride, keyStride;
    uint batches, queries, keys, group, tileRows;
} p;

const uint LOADS_IN_FLIGHT = 8;
const uint HIDING = MASK_TYPE == BOOL ? 0 : MASK_TYPE == F32 ? 0xFF800000u : MASK_TYPE == BF16 ? 0xFF80u : 0xFC00u;

shared uint seenFirst, seenEnd, plainFirst, plainEnd, plainCount;

// Whether any of these queries sees any of four keys, and whether the mask leaves all their scores alone.
bvec2 survey(Address batch, uint firstQuery, uint lastQuery, uint key) {
    bool isSeen = false, isPlain = true;
    for (uint query = firstQuery; query <= lastQuery; query += LOADS_IN_FLIGHT) {
        UNROLL for (uint i = 0; i < LOADS_IN_FLIGHT; i++) {
            Address row = rowAddress(batch, min(query + i, lastQuery), p.queryStride, MASK_TYPE);
            Address first = rowAddress(row, key, p.keyStride, MASK_TYPE);
            uvec4 bits = readFour(first, int(p.keyStride), p.keys - key, MASK_TYPE, ACCESS).low;
            bvec4 plain = MASK_TYPE == BOOL ? notEqual(bits, uvec4(0)) : equal(bits << 33 - 8 * sizeOf(MASK_TYPE), uvec4(0));
            isSeen = any(bvec2(isSeen, bits != uvec4(HIDING)));
            isPlain = all(bvec2(isPlain, all(plain)));
        }
    }
    return bvec2(isSeen, isPlain);
}

void main() {
    uint batch = groupIndex(), tile = takeDigit(batch, ceilDiv(p.queries * p.group, p.tileRows));
    if (batch >= p.batches) return;
    if (gl_LocalInvocationIndex == 0) {
        seenFirst = plainFirst = p.keys;
        seenEnd = plainEnd = plainCount = 0;
    }
    barrier();
    uint firstQuery = tile * p.tileRows / p.group;
    uint lastQuery = p.queryStride == 0 ? firstQuery : min(((tile + 1) * p.tileRows - 1) / p.group, p.queries - 1);
    for (uint key = 4 * gl_LocalInvocationIndex; key < p.keys; key += 4 * THREADS) {
        bvec2 found = survey(rowAddress(p.mask, batch, p.batchStride, MASK_TYPE), firstQuery, lastQuery, key);
        uint end = min(key + 4, p.keys);
        if (found.x) {
            atomicMin(seenFirst, key);
            atomicMax(seenEnd, end);
        }
        if (found.y) {
            atomicMin(plainFirst, key);
            atomicMax(plainEnd, end);
            atomicAdd(plainCount, end - key);
        }
    }
    barrier();
    uvec4 ranges = uvec4(seenFirst, seenEnd, plainFirst, plainFirst + plainCount == plainEnd ? plainEnd : 0);
    if (gl_LocalInvocationIndex == 0) Words4Out(p.ranges).at[groupIndex()] = ranges;
}
