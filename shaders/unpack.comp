#version 460
// Decodes quantized rows into a contiguous dense array. An invocation decodes one piece.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/weights.glsl"

layout(constant_id = 1) const uint Y_TYPE = F32;

layout(push_constant) uniform Arguments {
    Address w, y;
    uint firstRow, rows, k;
} p;

void main() {
    loadTable();
    uint index = groupIndex() * THREADS + gl_LocalInvocationIndex, row = index / (p.k / 8), piece = index % (p.k / 8);
    if (row >= p.rows) return;
    Eight values = decodePiece(fetchPiece(quantizedRow(p.w, p.firstRow + row, p.k), piece), piece % 4, 1.0);
    storeEight(rowAddress(p.y, row, p.k, Y_TYPE), piece, Y_TYPE, values);
}
