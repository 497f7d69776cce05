#version 460
// Turns each pair of a by its position (b) times its frequency. An invocation does a piece, or with HALVES, where
// element i pairs with i + d / 2 and a row's width is d / 2, a piece of each half.
// Angles are 64-bit fractions of a turn, which wrap exactly: float32 would be a hundredth of a radian out at 100,000.
#include "lib/common.glsl"
#include "lib/elements.glsl"

layout(constant_id = 1) const bool HALVES = false;
layout(constant_id = 2) const bool HAS_FACTORS = false;

layout(push_constant) uniform Arguments {
    Address a, b, y, factors, table;  // table: the angle of each pair at position 1
    uvec4 counts;
    ivec4 aStrides, bStrides, yStrides;
    uint pairs;
} p;

#include "lib/views.glsl"

uint64_t dividedBy(uint64_t angle, uint factorBits) {
    uint64_t quotient = angle / (bitsOf(factorBits, 0, 23) | 1u << 23);
    int shift = clamp(150 - int(bitsOf(factorBits, 23, 8)), -63, 63);
    quotient = shift >= 0 ? quotient << shift : quotient >> -shift;
    return int(factorBits) < 0 ? -quotient : quotient;
}

vec2 turned(vec2 values, uint pair, int position) {
    pair = min(pair, p.pairs - 1);
    uint64_t step = packUint2x32(Words2(p.table).at[pair]);
    if (HAS_FACTORS) {
        float factor = loadOne(p.factors, pair, F32);
        step = dividedBy(step, floatBitsToUint(factor));
        if (!(abs(factor) > 0)) values = vec2(uintBitsToFloat(0x7FC00000u));
    }
    float angle = float(int(step * uint64_t(int64_t(position)) >> 32)) * (6.283185307 / 4294967296.0);
    return cos(angle) * values + sin(angle) * vec2(-values.y, values.x);
}

View secondHalf(View view) { return View(elementAddress(view, p.pairs), view.step, view.type, view.aligned); }

void main() {
    uint row = groupIndex() * THREADS + gl_LocalInvocationIndex, piece = takeDigit(row, rowPieces());
    if (!findRow(row)) return;
    int position = int(Words(b.start).at[0]);
    Eight first = readPiece(a, piece);
    if (HALVES) {
        Eight second = readPiece(secondHalf(a), piece);
        UNROLL for (uint i = 0; i < 8; i++) {
            vec2 pair = turned(vec2(first[i / 4][i % 4], second[i / 4][i % 4]), piece * 8 + i, position);
            first[i / 4][i % 4] = pair.x;
            second[i / 4][i % 4] = pair.y;
        }
        writePiece(secondHalf(y), piece, second);
    } else {
        UNROLL for (uint i = 0; i < 2; i++)
            first[i] = vec4(turned(first[i].xy, piece * 4 + 2 * i, position),
                            turned(first[i].zw, piece * 4 + 2 * i + 1, position));
    }
    writePiece(y, piece, first);
}
