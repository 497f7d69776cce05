#version 460
// Finds the k largest of each segment of a row, in order. An invocation holds one piece. A long row takes several
// passes: each but the last leaves its segments' keys in y, which are the next one's a.
// A key is the value's rank among floats, then its index reversed. So NaN comes first, and ties go to the lower index.
#include "lib/common.glsl"
#include "lib/elements.glsl"

layout(constant_id = 2) const bool FROM_KEYS = false;
layout(constant_id = 3) const bool LAST = true;  // y is then the indices
layout(constant_id = 4) const bool SOFTMAX = false;  // of the k values, into b

layout(push_constant) uniform Arguments {
    Address a, b, y;
    uvec4 counts;
    ivec4 aStrides, bStrides, yStrides;
    uint k, segments;
} p;

#include "rowwise/views.glsl"

#define Reduced uint64_t

Reduced combine(Reduced left, Reduced right) { return max(left, right); }

#include "rowwise/row_reduce.glsl"

const uint SIGN = 0x80000000u;

uint64_t keyOf(float value, uint index) {
    uint bits = floatBitsToUint(value), size = bits & ~SIGN;
    uint rank = size > 0x7F800000u ? ~0u : bits > SIGN ? ~bits : size | SIGN;
    return packUint2x32(uvec2(~index, rank));
}

float valueOf(uint64_t key) {
    uint rank = uint(key >> 32);
    return uintBitsToFloat(rank >= SIGN ? rank & ~SIGN : ~rank);
}

void main() {
    uint row = rowIndex(), segment = takeDigit(row, p.segments), piece = segment * ROW_THREADS + rowLane();
    bool exists = findRow(row);
    uint64_t keys[8];  // 0 is no element
    Eight values = FROM_KEYS ? Eight(0) : readPiece(a, piece);
    UNROLL for (uint i = 0; i < 8; i++) {
        keys[i] = 0;
        if (!isInRow(piece, i)) continue;
        keys[i] = FROM_KEYS ? packUint2x32(Words2(a.start).at[piece * 8 + i])
                            : keyOf(values[i / 4][i % 4], piece * 8 + i);
    }

    uint64_t below = 0;
    uint ranks[8] = {~0u, ~0u, ~0u, ~0u, ~0u, ~0u, ~0u, ~0u};
    float top = 0, sum = 0;
    for (uint rank = 0; rank < p.k; rank++) {
        uint64_t best = 0;
        UNROLL for (uint i = 0; i < 8; i++) best = max(best, rank == 0 || keys[i] < below ? keys[i] : 0);
        below = reduceRow(best);
        if (exists && rowLane() == 0) {
            if (LAST) WordsOut(elementAddress(y, rank)).at[0] = ~uint(below);
            else Words2Out(y.start).at[segment * p.k + rank] = unpackUint2x32(below);
        }
        if (rank == 0) top = valueOf(below);
        sum += exp(valueOf(below) - top);
        UNROLL for (uint i = 0; i < 8; i++) ranks[i] = keys[i] == below ? rank : ranks[i];
    }
    if (!SOFTMAX || !exists) return;
    UNROLL for (uint i = 0; i < 8; i++)
        if (ranks[i] != ~0u) storeOne(b.start, ranks[i], F32, exp(valueOf(keys[i]) - top) / sum);
}
