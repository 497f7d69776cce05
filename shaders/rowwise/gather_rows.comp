#version 460
// y = the rows of the dense table a that b names, or zeros for an id out of range. An invocation does one piece.
#include "lib/common.glsl"
#include "lib/elements.glsl"

layout(push_constant) uniform Arguments {
    Address a, b, y;
    uvec4 counts;
    ivec4 aStrides, bStrides, yStrides;
    uint tableRows;
    int tableStride;
} p;

#include "rowwise/views.glsl"

void main() {
    uint row = groupIndex() * THREADS + gl_LocalInvocationIndex, piece = takeDigit(row, rowPieces());
    if (!findRow(row)) return;
    uint id = Words(b.start).at[0];
    a.start += Address(int64_t(min(id, p.tableRows - 1)) * p.tableStride * sizeOf(A_TYPE));
    Eight values = readPiece(a, piece);
    writePiece(y, piece, id < p.tableRows ? values : Eight(0));
}
