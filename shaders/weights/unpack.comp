#version 460
// Decodes quantized rows into a contiguous dense array. An invocation decodes one piece.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"
#include "weights/weights.glsl"

layout(constant_id = 1) const uint Y_TYPE = F32;
layout(constant_id = 2) const bool GATHERED = false;  // `ids` names the rows, and one out of range gives zeros

layout(push_constant) uniform Arguments {
    Address w, y, ids;
    uint firstRow, rows, k, tableRows;
} p;

void main() {
    loadTable();
    uint index = groupIndex() * THREADS + gl_LocalInvocationIndex, row = index / (p.k / 8), piece = index % (p.k / 8);
    if (row >= p.rows) return;
    uint id = GATHERED ? Words(p.ids).at[row] : row;
    Row source = quantizedRow(p.w, p.firstRow + min(id, p.tableRows - 1), p.k);
    Eight values = decodePiece(fetchPiece(source, piece), piece % 4, 1.0);
    storeEight(rowAddress(p.y, row, p.k, Y_TYPE), piece, Y_TYPE, id < p.tableRows ? values : Eight(0));
}
