#version 460
// y = a + b, or activation(a) * b. An invocation does one piece. With B_TYPE == ABSENT, b is a number in the bits of its
// address: as a float, and then as an integer.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"
#include "lib/prologue.glsl"

layout(constant_id = 1) const bool GATES = false;

layout(push_constant) uniform Arguments {
    Address a, b, y;
    uvec4 counts;
    ivec4 aStrides, bStrides, yStrides;
} p;

#include "rowwise/views.glsl"

// float32 would round integers over 2^24.
void addIntegers(uint piece) {
    for (uint i = 0; i < 8 && isInRow(piece, i); i++) {
        uint at = piece * 8 + i, term = B_TYPE == ABSENT ? uint(p.b >> 32) : Words(elementAddress(b, at)).at[0];
        WordsOut(elementAddress(y, at)).at[0] = Words(elementAddress(a, at)).at[0] + term;
    }
}

void main() {
    uint row = groupIndex() * THREADS + gl_LocalInvocationIndex, piece = takeDigit(row, rowPieces());
    if (!findRow(row)) return;
    if (Y_TYPE == I32) {
        addIntegers(piece);
        return;
    }
    vec4 number = vec4(uintBitsToFloat(uint(p.b)));
    Eight left = readPiece(a, piece), right = B_TYPE == ABSENT ? Eight(number, number) : readPiece(b, piece);
    writePiece(y, piece, GATES ? gated(left, right) : left + right);
}
