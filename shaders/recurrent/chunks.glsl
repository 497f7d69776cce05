// What the three kernels of the delta rule in chunks share. Within a chunk, with S the state before it:
//
//     R = V - diag(d) K S          d has each token's decay since the chunk began
//     Y = diag(d) Q S + ANSWERS R
//     S = d[last] S + K^T (CHANGES R)
//
// ANSWERS and CHANGES are triangular, and do not depend on S. So delta_split.comp and delta_solve.comp prepare all the
// chunks side by side, and only delta_chunks.comp takes them in turn.
//
// To keep float32's digits, an operand is scaled to float16's range, and held as a high and a low float16 each.
#include "recurrent/sequences.glsl"

layout(constant_id = 3) const uint KEY_HEADS = 1;
layout(constant_id = 4) const uint VALUE_HEADS = 1;
layout(constant_id = 5) const uint DK = 128;  // a multiple of 16
layout(constant_id = 6) const uint SHAPE_M = 16;
layout(constant_id = 7) const uint SHAPE_N = 16;
layout(constant_id = 8) const uint SHAPE_K = 16;

#include "lib/subgroup_matrices.glsl"

const uint CHUNK = 2 * SHAPE_M;
const float UNIT = 16384;  // no query or key is longer, once it is scaled
const float LOW_GAIN = 2048;  // low parts are as large as high ones, which keeps them from underflow

struct Chunk { uint row, first, count; };

// Each sequence starts a new chunk, so a ragged batch leaves room for one more of each.
uint firstChunkOf(uint index, Sequence s) {
    return HAS_OFFSETS ? (s.start - p.first) / CHUNK + index : index * ceilDiv(p.last - p.first, CHUNK);
}

Sequence partAt(uint index) { return partOf(sequenceAt(index), p.first, p.last); }

// One that no sequence uses has no tokens.
Chunk chunkAt(uint number) {
    uint index = HAS_OFFSETS ? 0 : number / ceilDiv(p.last - p.first, CHUNK);
    for (uint step = HAS_OFFSETS ? 1u << findMSB(p.sequences) : 0; step > 0; step /= 2) {
        uint next = min(index + step, p.sequences - 1);
        if (firstChunkOf(next, partAt(next)) <= number) index = next;
    }
    Sequence s = partAt(min(index, p.sequences - 1));
    uint skipped = number - firstChunkOf(index, s), first = s.start + skipped * CHUNK;
    bool exists = index < p.sequences && skipped < ceilDiv(s.end - s.start, CHUNK);
    return Chunk(s.row, first, exists ? min(s.end - first, CHUNK) : 0);
}

// A stack is two matrices of CHUNK rows: K over Q, or CHANGES over ANSWERS. It lies in blocks of 16 columns, with all
// the high parts before the low ones. Places count pieces of eight.
const uint STACK_PITCH = 2;

uint placeInStack(uint row, uint column) { return (column / 16 * 2 * CHUNK + row) * STACK_PITCH + column % 16 / 8; }
uint lowParts(uint width) { return 2 * CHUNK * width / 8; }
Address stackAt(Address stacks, uint index, uint width) { return rowAddress(stacks, index, 4 * CHUNK * width, F16); }

// Rounded to float16's digits by its bits, since a compiler may drop a conversion that is widened again. A subnormal
// would be rounded once more, so that is left to the low part.
float highPart(float value) {
    return abs(value) < LEAST_NORMAL_HALF ? 0 : uintBitsToFloat((floatBitsToUint(value) + 0x1000u) & 0xFFFFE000u);
}

vec4 highPart(vec4 four) { return vec4(highPart(four.x), highPart(four.y), highPart(four.z), highPart(four.w)); }

void storeInStack(Address stack, uint width, uint row, uint piece, Eight values) {
    Eight high = Eight(highPart(values[0]), highPart(values[1]));
    Words4Out(stack).at[placeInStack(row, 8 * piece)] = packEight(high);
    Words4Out(stack).at[placeInStack(row, 8 * piece) + lowParts(width)] = packEight((values - high) * LOW_GAIN);
}

#define LOAD_FROM_STACK(high, low, stack, width, row, column, order) \
    coopMatLoad(high, Words4(stack).at, placeInStack(row, column), STACK_PITCH, order); \
    coopMatLoad(low, Words4(stack).at, placeInStack(row, column) + lowParts(width), STACK_PITCH, order)

// The terms with a low part have sums of their own.
#define ADD_PRODUCT(large, small, aHigh, aLow, bHigh, bLow) \
    large = coopMatMulAdd(aHigh, bHigh, large); \
    small = coopMatMulAdd(aLow, bHigh, coopMatMulAdd(aHigh, bLow, small))
#define JOINED(large, small) (large + small * (1 / LOW_GAIN))
