#version 460
// y = a / sqrt(mean(a^2) + eps) * b, for each row.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"
#include "lib/prologue.glsl"

layout(push_constant) uniform Arguments {
    Address a, b, y;
    uvec4 counts;
    ivec4 aStrides, bStrides, yStrides;
    float eps;
} p;

#include "rowwise/views.glsl"

#define Reduced vec3

Reduced combine(Reduced left, Reduced right) { return left + right; }

#include "rowwise/row_reduce.glsl"

void main() {
    bool exists = findRow(rowIndex());
    // An invocation's first piece stays in its registers. Only longer rows are read twice.
    Eight first = readPiece(a, rowLane()), firstWeights = readPiece(b, rowLane());
    Reduced sums = squareSums(first);
    for (uint piece = rowLane() + ROW_THREADS; piece < rowPieces(); piece += ROW_THREADS)
        sums += squareSums(readPiece(a, piece));
    Norm norm = normOf(reduceRow(sums) / float(p.counts.x), p.eps);
    if (!exists) return;

    writePiece(y, rowLane(), normalized(first, firstWeights, norm));
    for (uint piece = rowLane() + ROW_THREADS; piece < rowPieces(); piece += ROW_THREADS)
        writePiece(y, piece, normalized(readPiece(a, piece), readPiece(b, piece), norm));
}
