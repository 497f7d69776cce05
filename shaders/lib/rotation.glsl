// Rotary position embedding. The kernel's push constants `p` give `pairs`, `factors`, and `table`: the angle of each
// pair at position 1. Angles are 64-bit fractions of a turn, which wrap exactly, where float32 would be a hundredth
// of a radian out at position 100,000.

layout(constant_id = 20) const bool HALVES = false;  // element i pairs with i + d / 2, and not with its neighbour
layout(constant_id = 21) const bool HAS_FACTORS = false;

#ifndef PAIRS
#define PAIRS p.pairs
#endif

uint64_t dividedBy(uint64_t angle, uint factorBits) {
    uint64_t quotient = angle / (bitsOf(factorBits, 0, 23) | 1u << 23);
    int shift = clamp(150 - int(bitsOf(factorBits, 23, 8)), -63, 63);
    quotient = shift >= 0 ? quotient << shift : quotient >> -shift;
    return int(factorBits) < 0 ? -quotient : quotient;
}

vec2 turned(vec2 values, uint pair, int position) {
    pair = min(pair, PAIRS - 1);
    uint64_t step = packUint2x32(Words2(p.table).at[pair]);
    if (HAS_FACTORS) {
        float factor = loadOne(p.factors, pair, F32);
        step = dividedBy(step, floatBitsToUint(factor));
        if (factor == 0 || isNaN(factor)) values = vec2(NOT_A_NUMBER);
    }
    float angle = float(int(step * uint64_t(int64_t(position)) >> 32)) * (6.283185307 / 4294967296.0);
    return cos(angle) * values + sin(angle) * vec2(-values.y, values.x);
}

Eight turnedNeighbours(Eight values, uint piece, int position) {
    UNROLL for (uint i = 0; i < 2; i++)
        values[i] = vec4(turned(values[i].xy, piece * 4 + 2 * i, position),
                         turned(values[i].zw, piece * 4 + 2 * i + 1, position));
    return values;
}

// A piece of the first half, and its partners in the second.
void turnHalves(inout Eight first, inout Eight second, uint piece, int position) {
    UNROLL for (uint i = 0; i < 8; i++) {
        vec2 pair = turned(vec2(first[i / 4][i % 4], second[i / 4][i % 4]), piece * 8 + i, position);
        first[i / 4][i % 4] = pair.x;
        second[i / 4][i % 4] = pair.y;
    }
}
