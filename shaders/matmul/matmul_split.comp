#version 460
// float32 times float32 on the matrix units. Each scaled element is split into two float16 numbers, high and low, and
// three of their four products are kept, which leaves an error of about 2^-22.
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
layout(constant_id = 14) const uint BUFFERS = 1;  // two save a barrier

// A row of a tile has its high parts, and then its low ones.
const uint TILE_K = SHAPE_K * SLICES, LOW_AT = TILE_K / 8, PITCH = 2 * LOW_AT + 1;
const uint BUFFER_PIECES = (TILE_M + TILE_N) * PITCH, TILE_PIECES = BUFFERS * BUFFER_PIECES;
const uint X_LOADS = (TILE_M * LOW_AT + THREADS - 1) / THREADS, W_LOADS = (TILE_N * LOW_AT + THREADS - 1) / THREADS;
const float LOW_GAIN = 2048;
// Far below its row's peak, an element is faint: it keeps too few digits, and may be out by this much.
const float FAINT = KEEPS_SUBNORMALS ? 1.0 / 131072 : 1.0 / 64;
const float FAINT_ERROR = KEEPS_SUBNORMALS ? 1.5e-11 : LEAST_NORMAL_HALF;

#include "matmul/matmul.glsl"
#include "matmul/scaled_tile.glsl"
#include "matmul/subgroup_sums.glsl"

shared bool metFaint;

DensePiece next[X_LOADS + W_LOADS];  // those of x come first
float gains[X_LOADS + W_LOADS];
uint faintest[X_LOADS + W_LOADS];  // the bits of the least size but zero, doubled and less one
MatrixSums lowSums[COUNT_M * COUNT_N];

uvec2 loadPlace(uint load) { return placeOf(load < X_LOADS ? load : load - X_LOADS, LOW_AT); }

uint rowInTile(uint load) { return min(loadPlace(load).x, load < X_LOADS ? tile.rows - 1 : TILE_N - 1); }

void fetch(uint k, uint load) {
    bool isX = load < X_LOADS;
#ifdef PATCHES
    if (isX) {
        next[load] = fetchPatch(rowInTile(load), k / 8 + loadPlace(load).y);
        return;
    }
#endif
    Address first = isX ? rowAddress(p.x, tile.xRow, p.xStride, F32) : rowAddress(p.w, tile.wRow, p.wStride, F32);
    uint before = isX ? rowInTile(load) * (p.xStride / 8) : (wRowOf(rowInTile(load)) - tile.wRow) * (p.wStride / 8);
    uint piece = loadPlace(load).y;
    next[load] = WHOLE_K || k + 8 * piece < tile.kEnd ? fetchDense(first + 4 * k, before + piece, F32) : ZERO_PIECE;
}

void startLoad(uint load) {
    fetch(tile.kFirst, load);
    uint row = rowInTile(load);
    gains[load] = gainOf(load < X_LOADS ? X_EXPONENT(row) : weightExponent(row));
    faintest[load] = ~0u;
}

// NVIDIA's compiler takes a number that is narrowed and widened again for the number itself.
uvec4 unseen(uvec4 words) { return words | HIDDEN_ZERO; }

void stage(uint start, uint load) {
    uvec4 least = min(2 * next[load].front - 1, 2 * next[load].back - 1);
    faintest[load] = min(min(faintest[load], min(least.x, least.y)), min(least.z, least.w));
    Eight values = amplified(widenEight(next[load], F32), gains[load]);
    uvec4 high = packEight(values);
    precise Eight rest = (values - widenEight(DensePiece(unseen(high), high), F16)) * LOW_GAIN;
    uvec2 place = loadPlace(load);
    uint rows = load < X_LOADS ? TILE_M : TILE_N, at = start + (place.x + (load < X_LOADS ? 0 : TILE_M)) * PITCH + place.y;
    if (rows * LOW_AT % THREADS != 0 && place.x >= rows) return;
    tiles[at] = high;
    tiles[at + LOW_AT] = packEight(rest);
}

// Matrix units round their sums towards zero, which adds up along k. So each high product starts from zero.
void multiplyTiles(uint start) {
    uint xAt = start + partM * PITCH + slice * SHAPE_K / 8, wAt = xAt + (TILE_M + partN - partM) * PITCH;
    MatrixW wHigh[COUNT_N], wLow[COUNT_N];
    UNROLL for (uint j = 0; j < COUNT_N; j++) {
        coopMatLoad(wHigh[j], tiles, wAt + j * SHAPE_N * PITCH, PITCH, BY_COLUMNS);
        coopMatLoad(wLow[j], tiles, wAt + j * SHAPE_N * PITCH + LOW_AT, PITCH, BY_COLUMNS);
    }
    UNROLL for (uint i = 0; i < COUNT_M; i++) {
        MatrixX xHigh, xLow;
        coopMatLoad(xHigh, tiles, xAt + i * SHAPE_M * PITCH, PITCH, BY_ROWS);
        coopMatLoad(xLow, tiles, xAt + i * SHAPE_M * PITCH + LOW_AT, PITCH, BY_ROWS);
        UNROLL for (uint j = 0; j < COUNT_N; j++) {
            uint at = i * COUNT_N + j;
            lowSums[at] = coopMatMulAdd(xHigh, wLow[j], coopMatMulAdd(xLow, wHigh[j], lowSums[at]));
            sums[at] += coopMatMulAdd(xHigh, wHigh[j], MatrixSums(0));
        }
    }
}

// An infinity's low part is NaN.
void addLowSums(uint at) {
    UNROLL for (uint e = 0; e < sums[at].length(); e++)
        sums[at][e] += exponentOf(sums[at][e]) == 255 ? 0 : lowSums[at][e] * (1 / LOW_GAIN);
}

// Whether faint elements could have spoiled these four sums, as when a huge element of x meets only zeros.
bool isDoubtful(vec4 four, int xShift, ivec4 shifts) {
    int highest = max(max(shifts.x, shifts.y), max(shifts.z, shifts.w));
    float size = 0, bound = float(tile.kEnd - tile.kFirst) * (FAINT_ERROR * 65536 / 1e-5);
    UNROLL for (uint c = 0; c < 4; c++) size += abs(four[c]) * powerOfTwo(shifts[c] - highest);
    bool isZeroRow = size == 0 && min(xShift, highest) == shiftOf(0);
    return size < bound && !isZeroRow;
}

vec4 plainSums(uint i, uint j) {
    vec4 four = vec4(0);
    [[dont_unroll]] for (uint piece = tile.kFirst / 8; piece * 8 < tile.kEnd; piece++) {
        Eight x = amplified(LOAD_GIVEN(i, piece, F32), powerOfTwo(-xShifts[i]));
        UNROLL for (uint c = 0; c < 4; c++) {
            Eight w = amplified(loadEight(tileWeightRow(j + c).start, piece, F32), powerOfTwo(-wShifts[j + c]));
            four[c] += addProducts(x[0], w[0], dot(x[1], w[1]));
        }
    }
    return four;
}

void finishSums(uint i, uint j, vec4 four) {
    ivec4 shifts = ivec4(wShifts[j], wShifts[j + 1], wShifts[j + 2], wShifts[j + 3]);
    [[dont_flatten]] if (metFaint && isDoubtful(four, xShifts[i], shifts)) four = plainSums(i, j);
    finishTileFour(i, j, four, xShifts[i] + shifts);
}

void main() {
    if (!findTile()) return;
    findPatches();
    EACH_OF_8(load, X_LOADS + W_LOADS, startLoad(load))
    if (gl_LocalInvocationIndex == 0) metFaint = false;
    loadWeightShifts();
    loadActivationShifts();
    startPart();
    UNROLL for (uint i = 0; i < COUNT_M * COUNT_N; i++) lowSums[i] = MatrixSums(0);
    [[dont_unroll]] for (uint k = tile.kFirst; k < tile.kEnd; k += TILE_K) {
        uint start = k / TILE_K % BUFFERS * BUFFER_PIECES;
        if (BUFFERS == 1) barrier();
        EACH_OF_8(load, X_LOADS + W_LOADS, stage(start, load))
        EACH_OF_8(load, X_LOADS + W_LOADS, fetch(k + TILE_K < tile.kEnd ? k + TILE_K : k, load))
        barrier();
        multiplyTiles(start);
    }
    UNROLL for (uint load = 0; load < X_LOADS + W_LOADS; load++)
        if (faintest[load] != ~0u && amplified(uintBitsToFloat(faintest[load] / 2 + 1), gains[load]) < FAINT)
            metFaint = true;
    EACH_OF_8(at, COUNT_M * COUNT_N, addLowSums(at))
    barrier();
    finishPart();
}
