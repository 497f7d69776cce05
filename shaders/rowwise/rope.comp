#version 460
// Turns each pair of a by its position (b) times its frequency. An invocation does a piece or, with HALVES, where a
// row's width is d / 2, a piece of each half.
#include "lib/common.glsl"
#include "lib/elements.glsl"

layout(push_constant) uniform Arguments {
    Address a, b, y, factors, table;
    uvec4 counts;
    ivec4 aStrides, bStrides, yStrides;
    uint pairs;
} p;

#include "lib/rotation.glsl"
#include "rowwise/views.glsl"

View secondHalf(View view) { return View(elementAddress(view, p.pairs), view.step, view.type, view.aligned); }

void main() {
    uint row = groupIndex() * THREADS + gl_LocalInvocationIndex, piece = takeDigit(row, rowPieces());
    if (!findRow(row)) return;
    int position = int(Words(b.start).at[0]);
    Eight first = readPiece(a, piece);
    if (HALVES) {
        Eight second = readPiece(secondHalf(a), piece);
        turnHalves(first, second, piece, position);
        writePiece(secondHalf(y), piece, second);
    } else {
        first = turnedNeighbours(first, piece, position);
    }
    writePiece(y, piece, first);
}
