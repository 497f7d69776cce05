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

// What the host knows in advance turns address arithmetic into constants.
layout(constant_id = 30) const uint FIXED_K = 0;  // k, and the stride of dense w
layout(constant_id = 31) const bool RAGGED = true;  // some tile of w is not whole, or starts inside a band
layout(constant_id = 32) const bool ONE_TILE_HIGH = false;
layout(constant_id = 33) const bool ONE_LAYER = false;  // one batch, one split
#define K (FIXED_K != 0 ? FIXED_K : p.k)
#define W_STRIDE (FIXED_K != 0 ? FIXED_K : p.wStride)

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
    uint tilesM = ONE_TILE_HIGH ? 1 : ceilDiv(p.m, TILE_M), tilesN = ceilDiv(p.n, TILE_N);
    uint layer = ONE_LAYER ? 0 : groupIndex() / (tilesM * tilesN), index = groupIndex() - layer * tilesM * tilesN;
    if (index >= tilesM * tilesN) return false;
    uint stretchStart = ONE_TILE_HIGH ? 0 : index / (STRETCH * tilesN) * STRETCH;
    uint height = min(STRETCH, tilesM - stretchStart);
    index -= stretchStart * tilesN;
    uint row = (stretchStart + index % height) * TILE_M, batch = layer % p.batches;
    tile.xRow = batch * p.xBatchRows + row;
    tile.yRow = layer * p.m + row;
    tile.rows = min(TILE_M, p.m - row);
    tile.column = index / height * TILE_N;
    tile.wRow = (p.wFirstRow + batch % p.wBatches * p.wBatchRows + tile.column) & (RAGGED || TILE_N < 8 ? ~0u : ~7u);
    tile.kFirst = layer / p.batches * p.splitLength;
    tile.kEnd = ONE_LAYER ? K : min(tile.kFirst + p.splitLength, K);
    return tile.kFirst < K;
}

// The row of w behind column `j` of the tile. Past n it is the last one, whose sums are then dropped.
uint wRowOf(uint j) { return tile.wRow + (RAGGED ? min(j, p.n - 1 - tile.column) : j); }

Row tileWeightRow(uint j) { return weightRow(p.w, wRowOf(j), W_STRIDE, K); }

// The same for column j + 8 * bands, in a form whose addresses differ by constants.
Row tileWeightRow(uint j, uint bands) {
    return RAGGED ? tileWeightRow(j + 8 * bands) : bandsBelow(tileWeightRow(j), bands, W_STRIDE);
}
