#version 460
// Norms each row of a, and turns it by the cosines in b and their sines. An invocation does one piece.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"
#include "lib/prologue.glsl"
#include "lib/given_rotation.glsl"

layout(push_constant) uniform Arguments {
    Address a, b, y, sines, weights;  // the sines have b's strides
    uvec4 counts;
    ivec4 aStrides, bStrides, yStrides;
    float eps;
} p;

#include "rowwise/views.glsl"

#define Reduced vec3

Reduced combine(Reduced left, Reduced right) { return left + right; }

#include "rowwise/row_reduce.glsl"

void main() {
    bool exists = findRow(rowIndex()), isOwn = rowLane() < rowPieces();
    uint piece = min(rowLane(), rowPieces() - 1);
    HeadPiece found = loadHeadPiece(a.start, A_TYPE, p.weights, b.start, p.sines + (b.start - p.b), piece);
    Norm norm = Norm(1, 1, 1);
    if (NORM_TYPE != ABSENT) norm = normOf(reduceRow(isOwn ? squareSums(found.own) : vec3(0)) / float(p.counts.x), p.eps);
    if (exists && isOwn) writePiece(y, piece, normedAndTurned(found, piece, norm));
}
