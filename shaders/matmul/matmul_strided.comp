#version 460
// The coopmat path for operands as they lie: either may be stored across k, as [k, m] or [k, n], and x in float16 needs
// no pass before it. A tile keeps its operand's order in shared memory, and the load of a matrix transposes it.
// Quantized weights come here only if they are across.
// With BFLOAT this is matmul_bfloat: both operands are bfloat16, and their bits take the way of float16's.
#include "lib/common.glsl"
#include "lib/matrix_arrays.glsl"
#include "lib/subgroup_matrices.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"
#include "weights/weights.glsl"

layout(constant_id = 1) const uint TILE_M = 64;
layout(constant_id = 2) const uint TILE_N = 64;
layout(constant_id = 3) const uint SLICES = 1;
layout(constant_id = 4) const uint PART_M = 32;
layout(constant_id = 5) const uint PART_N = 32;
layout(constant_id = 6) const uint SHAPE_M = 16;  // a shape that the device advertises
layout(constant_id = 7) const uint SHAPE_N = 16;
layout(constant_id = 8) const uint SHAPE_K = 16;
layout(constant_id = 9) const bool WHOLE_K = false;  // no tile reaches past the end of k
layout(constant_id = 14) const bool X_ACROSS = false;
layout(constant_id = 15) const bool W_ACROSS = false;
layout(constant_id = 16) const bool NARROWED = false;  // x is scaled: by a pass before this, or as a patch
layout(constant_id = 17) const bool OVERLAPS = false;  // the matrices wait in registers while the next tile is staged

#ifdef QUANTIZED
const uint LOAD_PIECES = 4;
#define WeightLoad Chunk
#else
const uint LOAD_PIECES = 1;
#define WeightLoad Piece
#endif

// A tile is so many lines, each of so many loads. A subgroup takes two matrices' depth of it.
const uint TILE_K = 2 * SHAPE_K * SLICES;
const uint X_LINES = X_ACROSS ? TILE_K : TILE_M, X_WIDTH = TILE_M * TILE_K / X_LINES / 8, X_PITCH = X_WIDTH + 1;
const uint W_LINES = W_ACROSS ? TILE_K : TILE_N, W_PITCH = TILE_N * TILE_K / W_LINES / 8 + 1;
const uint W_WIDTH = (W_PITCH - 1) / LOAD_PIECES, W_AT = X_LINES * X_PITCH, TILE_PIECES = W_AT + W_LINES * W_PITCH;
const uint X_LOADS = (X_LINES * X_WIDTH + THREADS - 1) / THREADS, W_LOADS = (W_LINES * W_WIDTH + THREADS - 1) / THREADS;
// Weights across k have an exponent for each k, which narrow_weighed.comp has moved into x.
const bool WEIGHED = W_ACROSS && WEIGHTS_SCALED;

#include "matmul/matmul.glsl"
#include "matmul/scaled_tile.glsl"
#ifdef PATCHES
layout(constant_id = 18) const bool STORES_DOWN = false;  // y is across, and its pixels come in aligned fours
#define FINISHES_DOWN
#endif
#include "matmul/subgroup_sums.glsl"

uvec4 nextX[X_LOADS];
WeightLoad nextW[W_LOADS];
uint exponents[W_LOADS];
MatrixX frontX[COUNT_M], backX[COUNT_M];
MatrixW frontW[COUNT_N], backW[COUNT_N];

// Neighbours take the chunks of eight rows, which lie side by side in memory.
uvec2 wPlace(uint load) {
    uint index = gl_LocalInvocationIndex + load * THREADS;
    return LOAD_PIECES > 1 ? uvec2(index / (8 * W_WIDTH) * 8 + index % 8, index / 8 % W_WIDTH) : placeOf(load, W_WIDTH);
}

bool isInside(uvec2 place, uint lines, uint width) { return lines * width % THREADS == 0 || place.x < lines; }

bool isBeforeEnd(uint k) { return WHOLE_K || k < tile.kEnd; }

// Rows and columns past the last repeat it. Past the end of k there are zeros.
uvec4 fetchX(uint k, uvec2 place) {
#ifdef PATCHES
    return fetchPatch(place.x, k / 8 + place.y).front;
#endif
    place.x = X_LINES * X_WIDTH % THREADS == 0 ? place.x : min(place.x, X_LINES - 1);
    if (!isBeforeEnd(k + (X_ACROSS ? place.x : 8 * place.y))) return uvec4(0);
    if (X_ACROSS) {
        Address line = rowAddress(p.x, tile.xRow - tile.row + k, p.xStride, F16) + 2 * tile.row;
        return Words4(line).at[place.x * (p.xStride / 8) + min(place.y, (tile.rows - 1) / 8)];
    }
    Address line = rowAddress(p.x, tile.xRow, p.xStride, F16) + 2 * k;
    return Words4(line).at[min(place.x, tile.rows - 1) * (p.xStride / 8) + place.y];
}

void fetchWeights(uint k, uint load) {
    uvec2 place = wPlace(load);
    place.x = W_LINES * W_WIDTH % THREADS == 0 ? place.x : min(place.x, W_LINES - 1);
    uint row = W_ACROSS ? tile.wRow - tile.column + k : tile.wRow;
    uint line = W_ACROSS ? min(place.x, WHOLE_K ? W_LINES : tile.kEnd - 1 - k) : wRowOf(place.x) - tile.wRow;
    if (WEIGHED) exponents[load] = uint(Bytes(p.wExponents).at[row + line]);
#ifdef QUANTIZED
    uint chunk = min(tile.column / 32 + place.y, p.n / 32 - 1);
    nextW[load] = fetchShare(weightRow(p.w, row + line, 0, p.n), chunk / 4, chunk % 4);
#else
    Address first = rowAddress(p.w, row, p.wStride, W_TYPE) + (W_ACROSS ? tile.column : k) * sizeOf(W_TYPE);
    uint piece = W_ACROSS && RAGGED ? min(place.y, (p.n - 1 - tile.column) / 8) : place.y;
    bool exists = isBeforeEnd(k + (W_ACROSS ? place.x : 8 * place.y));
    nextW[load] = exists ? fetchDense(first, line * (p.wStride / 8) + piece, W_TYPE) : ZERO_PIECE;
#endif
}

// Past the end, it repeats the last tile.
void fetchTiles(uint k) {
    k = min(k, (tile.kEnd - 1) / TILE_K * TILE_K);
    EACH_OF_8(load, W_LOADS, fetchWeights(k, load))
    UNROLL for (uint load = 0; load < X_LOADS; load++) nextX[load] = fetchX(k, placeOf(load, X_WIDTH));
}

void stageWeights(uint load) {
    uvec2 place = wPlace(load);
    if (!isInside(place, W_LINES, W_WIDTH)) return;
    uint at = W_AT + place.x * W_PITCH + place.y * LOAD_PIECES;
    float gain = gainOf(exponents[load]);
#ifdef QUANTIZED
    UNROLL for (uint i = 0; i < 4; i++) tiles[at + i] = decodeShare(nextW[load], i, gain);
#else
    tiles[at] = decodePiece(nextW[load], 0, gain);
#endif
}

void stageTiles() {
    EACH_OF_8(load, W_LOADS, stageWeights(load))
    UNROLL for (uint load = 0; load < X_LOADS; load++) {
        uvec2 place = placeOf(load, X_WIDTH);
        if (isInside(place, X_LINES, X_WIDTH)) tiles[place.x * X_PITCH + place.y] = NARROWED_X(place.x, nextX[load]);
    }
}

MatrixX loadX(uint i, uint depth) {
    MatrixX x;
    uint row = partM + i * SHAPE_M, k = (2 * slice + depth) * SHAPE_K;
    if (X_ACROSS) coopMatLoad(x, tiles, k * X_PITCH + row / 8, X_PITCH, BY_COLUMNS);
    else coopMatLoad(x, tiles, row * X_PITCH + k / 8, X_PITCH, BY_ROWS);
    return x;
}

MatrixW loadW(uint j, uint depth) {
    MatrixW w;
    uint column = partN + j * SHAPE_N, k = (2 * slice + depth) * SHAPE_K;
    if (W_ACROSS) coopMatLoad(w, tiles, W_AT + k * W_PITCH + column / 8, W_PITCH, BY_ROWS);
    else coopMatLoad(w, tiles, W_AT + column * W_PITCH + k / 8, W_PITCH, BY_COLUMNS);
    return w;
}

#define LOAD(x, w, depth) \
    UNROLL for (uint i = 0; i < COUNT_M; i++) x[i] = loadX(i, depth); \
    UNROLL for (uint j = 0; j < COUNT_N; j++) w[j] = loadW(j, depth);

#define MULTIPLY(x, w) \
    UNROLL for (uint j = 0; j < COUNT_N; j++) \
        UNROLL for (uint i = 0; i < COUNT_M; i++) \
            sums[i * COUNT_N + j] = coopMatMulAdd(x[i], w[j], sums[i * COUNT_N + j]);

void sumInTurn() {
    [[dont_unroll]] for (uint k = tile.kFirst; k < tile.kEnd; k += TILE_K) {
        barrier();
        stageTiles();
        fetchTiles(k + TILE_K);
        barrier();
        LOAD(frontX, frontW, 0)
        MULTIPLY(frontX, frontW)
        LOAD(backX, backW, 1)
        MULTIPLY(backX, backW)
    }
}

// Each barrier is followed by products whose matrices are loaded already.
void sumWithOverlap() {
    UNROLL for (uint i = 0; i < COUNT_M; i++) backX[i] = MatrixX(Element(0.0));
    UNROLL for (uint j = 0; j < COUNT_N; j++) backW[j] = MatrixW(Element(0.0));
    stageTiles();
    fetchTiles(tile.kFirst + TILE_K);
    [[dont_unroll]] for (uint k = tile.kFirst; k < tile.kEnd; k += TILE_K) {
        barrier();
        LOAD(frontX, frontW, 0)
        MULTIPLY(backX, backW)
        LOAD(backX, backW, 1)
        barrier();
        stageTiles();
        fetchTiles(k + 2 * TILE_K);
        MULTIPLY(frontX, frontW)
    }
    MULTIPLY(backX, backW)
}

void loadShifts() {
    if (WEIGHED) {
        for (uint i = gl_LocalInvocationIndex; i < tile.rows; i += THREADS)
            xShifts[i] = int(Words(p.xExponents).at[tile.xRow + i]);
        return;
    }
    if (NARROWED) loadActivationShifts();
    if (WEIGHTS_SCALED) loadWeightShifts();
}

void finishSums(uint i, uint j, vec4 four) {
    ivec4 shifts = ivec4(NARROWED ? xShifts[i] : 0);
    if (WEIGHTS_SCALED && !WEIGHED) shifts += ivec4(wShifts[j], wShifts[j + 1], wShifts[j + 2], wShifts[j + 3]);
    finishTileFour(i, j, four, shifts);
}

#ifdef PATCHES
void finishDown(uint i, uint j, vec4 four) {
    uint column = tile.column + j;
    if (column >= p.n) return;
    UNROLL for (uint r = 0; (NARROWED || WEIGHTS_SCALED) && r < 4; r++)
        four[r] = unscaleResult(four[r], (NARROWED ? xShifts[i + r] : 0) + (WEIGHTS_SCALED ? wShifts[j] : 0));
    if (BIAS_TYPE != ABSENT) four += loadOne(p.bias, column, BIAS_TYPE);
    storeFour(placeAcross(yRowOf(i), column), 0, Y_TYPE, four);
}
#endif

void main() {
    if (!findTile()) return;
    findPatches();
    UNROLL for (uint load = 0; load < W_LOADS; load++)
        exponents[load] = W_ACROSS ? UNSCALED : weightExponent(min(wPlace(load).x, TILE_N - 1));
    fetchTiles(tile.kFirst);
    loadTable();
    loadShifts();
    startPart();
    if (OVERLAPS) sumWithOverlap();
    else sumInTurn();
    barrier();
#ifdef PATCHES
    if (STORES_DOWN) finishPartDown();
    else
#endif
    finishPart();
}
