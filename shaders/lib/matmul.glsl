// What the product kernels share: y[m, n] = x[m, k] * w[n, k]^T for each batch, and which tile a workgroup owns.
// A kernel defines TILE_M and TILE_N before it includes this file.

layout(push_constant) uniform Arguments {
    Address x, xExponents, w, wExponents, y, bias, residual;
    uint m, n, k, batches;
    uint xStride, wStride, yStride, residualStride;  // elements from one row to the next
    uint xBatchRows, wBatchRows;                     // rows from one batch to the next; 0 broadcasts
    uint wBatches, wFirstRow;                        // w starts over after this many batches
    uint splitLength;  // each split sums this much of k, into rows of y of its own
} p;

layout(constant_id = 30) const uint FIXED_K = 0;  // a known k turns address arithmetic into constants
layout(constant_id = 31) const bool RAGGED = true;  // n does not fill its last tile
#define K (FIXED_K != 0 ? FIXED_K : p.k)

#include "epilogue.glsl"

struct Tile {
    uint xRow, yRow, rows;  // the first row of x and of y, and how many of TILE_M exist
    uint wRow, column;      // the first row of w, and the column of y that it gives
    uint kFirst, kEnd;
};
Tile tile;

// Workgroups that run together should share rows of both operands, so m is walked in stretches of this many tiles.
const uint STRETCH = 16;

// False for a workgroup with nothing to do.
bool findTile() {
    uint tilesM = ceilDiv(p.m, TILE_M), tilesN = ceilDiv(p.n, TILE_N);
    uint index = groupIndex() % (tilesM * tilesN), layer = groupIndex() / (tilesM * tilesN);
    uint stretchStart = index / (STRETCH * tilesN) * STRETCH, height = min(STRETCH, tilesM - stretchStart);
    index -= stretchStart * tilesN;
    uint row = (stretchStart + index % height) * TILE_M, batch = layer % p.batches;
    tile.xRow = batch * p.xBatchRows + row;
    tile.yRow = layer * p.m + row;
    tile.rows = min(TILE_M, p.m - row);
    tile.column = index / height * TILE_N;
    tile.wRow = p.wFirstRow + batch % p.wBatches * p.wBatchRows + tile.column;
    tile.kFirst = layer / p.batches * p.splitLength;
    tile.kEnd = min(tile.kFirst + p.splitLength, K);
    return tile.kFirst < K;
}

// The row of w behind column `j` of the tile. Past n it is the last one, whose sums are then dropped.
uint wRowOf(uint j) { return tile.wRow + (RAGGED ? min(j, p.n - 1 - tile.column) : j); }

Row tileWeightRow(uint j) { return weightRow(p.w, wRowOf(j), p.wStride, K); }

// The same for column j + 8 * bands, in a form whose addresses differ by constants.
Row tileWeightRow(uint j, uint bands) {
    return RAGGED ? tileWeightRow(j + 8 * bands) : bandsBelow(tileWeightRow(j), bands, p.wStride);
}
