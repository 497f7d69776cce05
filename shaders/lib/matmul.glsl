// What the product kernels share: y[m, n] = x[m, k] * w[n, k]^T for each batch, and which tile a workgroup owns.
// A kernel defines TILE_M and TILE_N before it includes this file.

layout(push_constant) uniform Arguments {
    // xExtra is x's exponents, the other operand of a prologue or, for int8, the sums of x's rows.
    Address x, xExtra, w, wExponents, y, bias, residual;
#ifdef SCALED
    Address xScales, wScales;
#else
    Address routes, pairOfRow;  // for experts: the ids or the tiles, and the sorted rows (route_experts.comp)
#endif
    uint m, n, k, batches;
    uint xStride, wStride, yStride, residualStride;  // elements from one row to the next
    uint xBatchRows, wBatchRows;                     // rows from one batch to the next; 0 broadcasts
    uint wBatches, wFirstRow;                        // w starts over after this many batches
    uint splitLength;  // each split sums this much of k, into rows of y of its own
    uint pairsPerRow;  // the (token, expert) pairs that share a row of x
} p;

// What the host knows in advance turns address arithmetic into constants.
layout(constant_id = 30) const uint FIXED_K = 0;  // k, and the stride of dense w
layout(constant_id = 31) const bool RAGGED = true;  // some tile of w is not whole, or starts inside a band
layout(constant_id = 32) const bool ONE_TILE_HIGH = false;
layout(constant_id = 33) const bool ONE_LAYER = false;  // one batch, one split
// With experts, w has a batch for each, and y a row for each (token, expert) pair. As in _plan/matmul/routing.py.
const uint UNROUTED = 0, BY_PAIR = 1, SORTED = 2;
layout(constant_id = 34) const uint ROUTING = UNROUTED;
#define K (FIXED_K != 0 ? FIXED_K : p.k)
#define W_STRIDE (FIXED_K != 0 ? FIXED_K : p.wStride)

// There is no room for both routes and scales, and no call has both.
#ifdef SCALED
#define ROUTES p.x  // never read
#define PAIR_OF_ROW p.x
#else
#define ROUTES p.routes
#define PAIR_OF_ROW p.pairOfRow
#endif

#include "epilogue.glsl"

struct Tile {
    uint xRow, yRow, rows;  // the first row of x and of y, and how many of TILE_M exist
    uint wRow, column;      // the first row of w, and the column of y that it gives
    uint kFirst, kEnd;
    bool blank;  // its expert does not exist, so its sums count as zeros
};
Tile tile;

// Workgroups that run together should share rows of both operands, so m is walked in stretches of this many tiles.
const uint STRETCH = 16;

void placeTile(uint batch, uint columnTile, uint split) {
    tile.blank = ROUTING != UNROUTED && batch >= p.wBatches;
    tile.column = columnTile * TILE_N;
    tile.wRow = (p.wFirstRow + batch % p.wBatches * p.wBatchRows + tile.column) & (RAGGED || TILE_N < 8 ? ~0u : ~7u);
    tile.kFirst = split * p.splitLength;
    tile.kEnd = ONE_LAYER ? K : min(tile.kFirst + p.splitLength, K);
}

// Here `p.batches` counts the listed tiles, `p.m` the pairs, and `tile.xRow` sorted rows.
bool findSortedTile() {
    uint split = groupIndex(), columnTile = takeDigit(split, ceilDiv(p.n, TILE_N));
    uvec4 listed = Words4(ROUTES).at[takeDigit(split, p.batches)];
    tile.xRow = listed.y;
    tile.yRow = split * p.m;
    tile.rows = listed.z;
    placeTile(listed.x, columnTile, split);
    return tile.rows > 0 && tile.kFirst < K;
}

// False for a workgroup with nothing to do. It sets every field even then: NVIDIA's driver 580 can lose a spilled
// value that some path leaves unset (docs/devices.md).
bool findTile() {
    if (ROUTING == SORTED) return findSortedTile();
    uint tilesM = ONE_TILE_HIGH ? 1 : ceilDiv(p.m, TILE_M), tilesN = ceilDiv(p.n, TILE_N);
    uint layer = ONE_LAYER ? 0 : groupIndex() / (tilesM * tilesN), index = groupIndex() - layer * tilesM * tilesN;
    bool exists = !ONE_LAYER || index < tilesM * tilesN;
    if (ONE_LAYER) index = min(index, tilesM * tilesN - 1);
    uint stretchStart = ONE_TILE_HIGH ? 0 : index / (STRETCH * tilesN) * STRETCH;
    uint height = min(STRETCH, tilesM - stretchStart);
    index -= stretchStart * tilesN;
    uint row = (stretchStart + index % height) * TILE_M, batch = layer % p.batches;
    tile.xRow = (ROUTING == BY_PAIR ? batch / p.pairsPerRow : batch) * p.xBatchRows + row;
    tile.yRow = layer * p.m + row;
    tile.rows = min(TILE_M, p.m - row);
    placeTile(ROUTING == BY_PAIR ? Words(ROUTES).at[batch] : batch, index / height, layer / p.batches);
    return exists && tile.kFirst < K;
}

uint pairOf(uint i) { return Words(PAIR_OF_ROW).at[tile.xRow + i]; }

// Row `i` of the tile in x as the caller gave it, for kernels with no narrowing pass. Past the last it repeats.
Address givenRow(uint i, uint type) {
    i = min(i, tile.rows - 1);
    return rowAddress(p.x, ROUTING == SORTED ? pairOf(i) / p.pairsPerRow * p.xBatchRows : tile.xRow + i, p.xStride,
                      type);
}

uint yRowOf(uint i) { return tile.yRow + (ROUTING == SORTED ? pairOf(i) : i); }

// The row of w behind column `j` of the tile. Past n it is the last one, whose sums are then dropped.
uint wRowOf(uint j) { return tile.wRow + (RAGGED ? min(j, p.n - 1 - tile.column) : j); }

#ifdef SCALED
float givenScale(uint i, uint at) { return blockScale(p.xScales, X_SCALING, tile.xRow + min(i, tile.rows - 1), at, K); }
float weightScale(uint row, uint at) { return blockScale(p.wScales, W_SCALING, row, at, K); }

float finalSum(uint i, uint j, float sum) {
    return sum * rowScale(p.xScales, X_SCALING, tile.xRow + i) * rowScale(p.wScales, W_SCALING, wRowOf(j));
}
#else
float givenScale(uint i, uint at) { return 1; }
float finalSum(uint i, uint j, float sum) { return tile.blank ? 0 : sum; }
#endif

void finishTileOne(uint i, uint j, float sum) { finishOne(yRowOf(i), tile.column + j, finalSum(i, j, sum)); }

void finishTileFour(uint i, uint j, vec4 sums) {
    UNROLL for (uint c = 0; c < 4; c++) sums[c] = finalSum(i, j + c, sums[c]);
    finishFour(yRowOf(i), tile.column + j, sums);
}

Row tileWeightRow(uint j) { return weightRow(p.w, wRowOf(j), W_STRIDE, K); }

// The same for column j + 8 * bands, in a form whose addresses differ by constants.
Row tileWeightRow(uint j, uint bands) {
    return RAGGED ? tileWeightRow(j + 8 * bands) : bandsBelow(tileWeightRow(j), bands, W_STRIDE);
}
