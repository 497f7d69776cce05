// What the product kernels share: y[m, n] = x[m, k] * w[n, k]^T for each batch, and which tile a workgroup owns.
// A kernel defines TILE_M and TILE_N before it includes this file.

// Push constants hold 128 bytes, and have what every tile needs at once. Other numbers go here, at the cost of a load.
layout(buffer_reference, buffer_reference_align = 16) restrict readonly buffer Table {
    uint xBatchRows, wBatchRows;  // rows from one batch to the next; 0 broadcasts
    uint wBatches;                // w starts over after this many batches
    uint pairsPerRow;             // the (token, expert) pairs that share a row of x
#ifdef PATCHES
    uvec4 imageSize;  // and the pieces of a pixel
    uvec4 counts, taps, stride, padding, dilation;
#endif
};

layout(push_constant) uniform Arguments {
    Address x, w, y, bias, residual, table;
    Address routes;  // each pair's expert or, once they are sorted, what route_experts.comp lists
#ifdef SCALED
    Address xScales, wScales;
#else
    Address prologue;  // the norm's weights, or the gate
#endif
#ifdef INTEGERS
    Address xSums;   // of each row (integer_row_sums.comp)
    Address totals;  // of each split (integer_finish.comp)
#else
    Address xExponents, wExponents;
#endif
    uint m, n, k, batches;
    uint xStride, yStride, residualStride;  // elements from one row to the next
#ifdef QUANTIZED
    uint wFirstRow;
#else
    uint wStride;
#endif
    uint splitLength;  // each split sums this much of k, into rows of y of its own
} p;

// What the host knows in advance turns address arithmetic into constants.
layout(constant_id = 30) const uint FIXED_K = 0;  // k, and the stride of dense w
layout(constant_id = 31) const bool RAGGED = true;  // some tile of w is not whole, or starts inside a band
layout(constant_id = 32) const bool ONE_TILE_HIGH = false;
layout(constant_id = 33) const bool ONE_LAYER = false;  // one batch, one split
// With experts, w has a batch for each, and y a row for each (token, expert) pair. As in _plan/matmul/routing.py.
const uint UNROUTED = 0, BY_PAIR = 1, SORTED = 2;
layout(constant_id = 34) const uint ROUTING = UNROUTED;
layout(constant_id = 38) const bool BATCHED = false;  // there is a table: for several batches, or for experts
#define K (FIXED_K != 0 ? FIXED_K : p.k)
#ifdef QUANTIZED
#define W_STRIDE 0
#define W_FIRST_ROW p.wFirstRow
#else
#define W_STRIDE (FIXED_K != 0 ? FIXED_K : p.wStride)
#define W_FIRST_ROW 0
#endif

struct Tile {
    uint xRow, yRow, rows;  // the first row of x and of y, and how many of TILE_M exist
    uint row;               // the first again, counted within its batch
    uint wRow, column;      // the first row of w, and the column of y that it gives
    uint kFirst, kEnd;
    uint expert;
    bool blank;  // its expert does not exist, so its sums count as zeros
};
Tile tile;

// Each expert has a bias of its own. The first split adds it, since the pass that sums the splits knows no experts.
#ifdef PATCHES
#define HAS_ONE_BIAS !BATCHED  // and so has each group of a convolution
#else
#define HAS_ONE_BIAS ROUTING == UNROUTED
#endif
#define BIASES (HAS_ONE_BIAS ? p.bias : rowAddress(p.bias, tile.expert, p.n, BIAS_TYPE))
#define TAKES_BIAS (HAS_ONE_BIAS || (!tile.blank && tile.kFirst == 0))
#include "matmul/epilogue.glsl"

struct Batches { uint xRows, wRows, wCount, pairsPerRow; };
Batches batches;

// Workgroups that run together should share rows of both operands, so m is walked in stretches of this many tiles.
const uint STRETCH = 16;

void placeTile(uint batch, uint columnTile, uint split) {
    tile.blank = ROUTING != UNROUTED && batch >= batches.wCount;
    tile.column = columnTile * TILE_N;
    tile.expert = batch % batches.wCount;
    tile.wRow = W_FIRST_ROW + tile.expert * batches.wRows + tile.column;
    tile.wRow &= RAGGED || TILE_N < 8 ? ~0u : ~7u;
    tile.kFirst = split * p.splitLength;
    tile.kEnd = ONE_LAYER ? K : min(tile.kFirst + p.splitLength, K);
}

// Here `p.batches` counts the listed tiles, `p.m` the pairs, and `tile.xRow` sorted rows.
bool findSortedTile() {
    uint split = groupIndex(), columnTile = takeDigit(split, ceilDiv(p.n, TILE_N));
    uvec4 listed = Words4(p.routes).at[takeDigit(split, p.batches)];
    tile.xRow = listed.y;
    tile.row = 0;
    tile.yRow = split * p.m;
    tile.rows = listed.z;
    placeTile(listed.x, columnTile, split);
    return tile.rows > 0 && tile.kFirst < K;
}

// False for a workgroup with nothing to do. It sets every field even then: NVIDIA's driver 580 can lose a spilled
// value that some path leaves unset (docs/devices.md).
bool findTile() {
    Table table = Table(p.table);
    batches = Batches(0, 0, 1, 1);
    if (BATCHED) batches = Batches(table.xBatchRows, table.wBatchRows, table.wBatches, table.pairsPerRow);
    if (ROUTING == SORTED) return findSortedTile();
    uint tilesM = ONE_TILE_HIGH ? 1 : ceilDiv(p.m, TILE_M), tilesN = ceilDiv(p.n, TILE_N);
    uint layer = ONE_LAYER ? 0 : groupIndex() / (tilesM * tilesN), index = groupIndex() - layer * tilesM * tilesN;
    bool exists = !ONE_LAYER || index < tilesM * tilesN;
    if (ONE_LAYER) index = min(index, tilesM * tilesN - 1);
    uint stretchStart = ONE_TILE_HIGH ? 0 : index / (STRETCH * tilesN) * STRETCH;
    uint height = min(STRETCH, tilesM - stretchStart);
    index -= stretchStart * tilesN;
    uint row = (stretchStart + index % height) * TILE_M, batch = BATCHED ? layer % p.batches : 0;
    tile.xRow = (ROUTING == BY_PAIR ? batch / batches.pairsPerRow : batch) * batches.xRows + row;
    tile.yRow = layer * p.m + row;
    tile.row = row;
    tile.rows = min(TILE_M, p.m - row);
    placeTile(ROUTING == BY_PAIR ? Words(p.routes).at[batch] : batch, index / height,
              BATCHED ? layer / p.batches : layer);
    return exists && tile.kFirst < K;
}

uint pairOf(uint i) { return Words(p.routes).at[4 * p.batches + tile.xRow + i]; }

// Row `i` of the tile in x as the caller gave it, for kernels with no narrowing pass. Past the last it repeats.
Address givenRow(uint i, uint type) {
    i = min(i, tile.rows - 1);
    uint row = ROUTING == SORTED ? pairOf(i) / batches.pairsPerRow * batches.xRows : tile.xRow + i;
    return rowAddress(p.x, row, p.xStride, type);
}

// For kernels that also have a variant for convolution.
#ifdef PATCHES
#include "matmul/patches.glsl"
#define FETCH_GIVEN(i, piece, type) fetchPatch(i, piece)
#define LOAD_GIVEN(i, piece, type) widenEight(fetchPatch(i, piece), type)
#define NARROWED_X(i, bits) narrowedPatch(i, bits)
#define X_EXPONENT(i) (SCALES_PATCHES ? patchExponents[i] : UNSCALED)
#else
#define FETCH_GIVEN(i, piece, type) fetchDense(givenRow(i, type), piece, type)
#define LOAD_GIVEN(i, piece, type) loadEight(givenRow(i, type), piece, type)
#define NARROWED_X(i, bits) (bits)
#define X_EXPONENT(i) uint(Bytes(p.xExponents).at[tile.xRow + i])
#define findPatches()
#endif

uint yRowOf(uint i) { return tile.yRow + (ROUTING == SORTED ? pairOf(i) : i); }

// The row of w behind column `j` of the tile. Past n it is the last one, whose sums are then dropped.
uint wRowOf(uint j) { return tile.wRow + (RAGGED ? min(j, p.n - 1 - tile.column) : j); }

#ifdef SCALED
float givenScale(uint i, uint at) { return blockScale(p.xScales, X_SCALING, tile.xRow + min(i, tile.rows - 1), at, K); }
float weightScale(uint row, uint at) { return blockScale(p.wScales, W_SCALING, row, at, K); }
vec2 rowScales(uint i, uint j) {
    uint row = tile.xRow + min(i, tile.rows - 1);
    return vec2(rowScale(p.xScales, X_SCALING, row), rowScale(p.wScales, W_SCALING, wRowOf(j)));
}
#else
float givenScale(uint i, uint at) { return 1; }
#endif

// The true value of a sum that is 2^shift too small, and lacks the rows' scales.
float finalSum(uint i, uint j, float sum, int shift) {
    if (tile.blank) return 0;
#ifdef SCALED
    return scaledResult(sum, rowScales(i, j), shift);
#else
    return unscaleResult(sum, shift);
#endif
}

void finishTileOne(uint i, uint j, float value) { finishOne(yRowOf(i), tile.column + j, value); }

void finishTileFour(uint i, uint j, vec4 sums, ivec4 shifts) {
#ifndef SCALED
    // Nearly always one factor will do, and the result is far from subnormal.
    uvec4 exponents = uvec4(shifts + 90);
    [[dont_flatten]] if (max(max(exponents.x, exponents.y), max(exponents.z, exponents.w)) <= 217 && !tile.blank)
        sums *= uintBitsToFloat((exponents + 37) << 23);
    else
#endif
    UNROLL for (uint c = 0; c < 4; c++) sums[c] = finalSum(i, j + c, sums[c], shifts[c]);
    finishFour(yRowOf(i), tile.column + j, sums);
}

Row tileWeightRow(uint j) { return weightRow(p.w, wRowOf(j), W_STRIDE, K); }

// The same for column j + 8 * bands, in a form whose addresses differ by constants.
Row tileWeightRow(uint j, uint bands) {
    return RAGGED ? tileWeightRow(j + 8 * bands) : bandsBelow(tileWeightRow(j), bands, W_STRIDE);
}
