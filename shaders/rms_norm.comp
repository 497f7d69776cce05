#version 460
// y = a / sqrt(mean(a^2) + eps) * b, for each row.
#include "lib/common.glsl"
#include "lib/elements.glsl"

layout(push_constant) uniform Arguments {
    Address a, b, y;
    uvec4 counts;
    ivec4 aStrides, bStrides, yStrides;
    float eps;
} p;

#include "lib/views.glsl"

// The sum of squares, and that of the values times SHRINK, which takes over where the first overflows.
#define Reduced vec2
const float SHRINK = 1.0 / 18446744073709551616.0 / 65536;  // 2^-80

Reduced combine(Reduced left, Reduced right) { return left + right; }

#include "lib/row_reduce.glsl"

float squares(Eight values) { return addProducts(values[0], values[0], dot(values[1], values[1])); }

Reduced squareSums(Eight values) {
    precise Eight shrunk = values * SHRINK;
    return vec2(squares(values), squares(shrunk));
}

void finishPiece(uint piece, Eight values, Eight weights, vec2 factors) {
    precise Eight inRange = values * factors.x;
    writePiece(y, piece, matrixCompMult(inRange * factors.y, weights));
}

void main() {
    bool exists = findRow(rowIndex());
    // An invocation's first piece stays in its registers. Only longer rows are read twice.
    Eight first = readPiece(a, rowLane()), firstWeights = readPiece(b, rowLane());
    Reduced sums = squareSums(first);
    for (uint piece = rowLane() + ROW_THREADS; piece < rowPieces(); piece += ROW_THREADS)
        sums += squareSums(readPiece(a, piece));
    vec2 means = reduceRow(sums) / float(p.counts.x);
    if (!exists) return;

    vec2 factors = means.x > 1e30 ? vec2(SHRINK, inversesqrt(means.y)) : vec2(1, inversesqrt(means.x + p.eps));
    finishPiece(rowLane(), first, firstWeights, factors);
    for (uint piece = rowLane() + ROW_THREADS; piece < rowPieces(); piece += ROW_THREADS)
        finishPiece(piece, readPiece(a, piece), readPiece(b, piece), factors);
}
