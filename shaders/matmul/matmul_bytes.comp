#version 460
// The packed path with accumulate="int32": each chunk of x and of w is rounded to bytes with one scale as it enters
// shared memory, and one instruction multiplies four pairs of those. x comes from narrow_rows.comp.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"
#include "weights/weights.glsl"

layout(constant_id = 1) const uint TILE_M = 64;
layout(constant_id = 2) const uint TILE_N = 64;
layout(constant_id = 3) const uint TILE_K = 32;
layout(constant_id = 4) const uint PART_M = 4;  // one invocation's part of the tile; up to 8
layout(constant_id = 5) const uint PART_N = 4;  // 4 or 8

#include "matmul/matmul.glsl"
#include "matmul/scaled_tile.glsl"

const uint THREADS_M = TILE_M / PART_M, THREADS_N = TILE_N / PART_N, ROW_CHUNKS = TILE_K / 32;
const uint X_CHUNKS = TILE_M * ROW_CHUNKS, W_CHUNKS = TILE_N * ROW_CHUNKS;  // each at most THREADS
// Added to a small integer, this leaves it in the mantissa. Conversions between integers and floats are much slower.
const float MANTISSA_ZERO = 12582912;

struct Rounded { uvec4 front, back; float scale; };

shared uvec4 fronts[X_CHUNKS + W_CHUNKS], backs[X_CHUNKS + W_CHUNKS];
shared float scales[X_CHUNKS + W_CHUNKS];

// The first invocations bring w, and the last ones x.
uint wChunk, xChunk;
uvec4 nextX[4];
Chunk nextW;
uvec2 mine;  // this invocation's first row, and its first four columns
Rounded xParts[PART_M];
float sums[PART_M * PART_N];

uint toBytes(vec4 values, float gain) {
    uvec4 bits = floatBitsToUint(fma(values, vec4(gain), vec4(MANTISSA_ZERO)));
    return bitfieldInsert(bitfieldInsert(bits.x, bits.y, 8, 8), bitfieldInsert(bits.z, bits.w, 8, 8), 16, 16);
}

void stageChunk(uint at, Eight pieces[4]) {
    uint size = 0;  // as bits, by which a NaN is the largest
    UNROLL for (uint i = 0; i < 32; i++) size = max(size, floatBitsToUint(pieces[i / 8][i / 4 % 2][i % 4]) & ~SIGN_BIT);
    float peak = uintBitsToFloat(size), gain = 127 / max(peak, 1e-30);
    UNROLL for (uint i = 0; i < 4; i++) {
        fronts[at][i] = toBytes(pieces[i][0], gain);
        backs[at][i] = toBytes(pieces[i][1], gain);
    }
    scales[at] = peak / 127;
}

void fetchTiles(uint k) {
    if (wChunk < W_CHUNKS) {
        uint chunk = k / 32 + wChunk / TILE_N;
        nextW = fetchShare(tileWeightRow(wChunk % TILE_N), chunk / 4, chunk % 4);
    }
    Address row = rowAddress(p.x, tile.xRow + min(xChunk % TILE_M, tile.rows - 1), p.xStride, F16);
    UNROLL for (uint i = 0; xChunk < X_CHUNKS && i < 4; i++) nextX[i] = Words4(row).at[k / 8 + xChunk / TILE_M * 4 + i];
}

// An invocation's columns come in fours, but its neighbours must find theirs side by side.
uint wPlace(uint chunk, uint j) { return X_CHUNKS + chunk * TILE_N + j % 4 * (TILE_N / 4) + j / 4; }

void stageTiles(float gain) {
    Eight pieces[4];
    if (wChunk < W_CHUNKS) {
        EACH_OF_4(i, 4, pieces[i] = decodeShare(nextW, i, gain))
        stageChunk(wPlace(wChunk / TILE_N, wChunk % TILE_N), pieces);
    }
    if (xChunk < X_CHUNKS) {
        UNROLL for (uint i = 0; i < 4; i++) pieces[i] = widenEight(DensePiece(nextX[i], uvec4(0)), F16);
        stageChunk(xChunk, pieces);
    }
}

Rounded roundedAt(uint at) { return Rounded(fronts[at], backs[at], scales[at]); }

void multiplyColumn(uint chunk, uint j) {
    Rounded w = roundedAt(wPlace(chunk, j % 4) + j / 4 * THREADS_N + mine.y);
    UNROLL for (uint i = 0; i < PART_M; i++) {
        int sum = floatBitsToInt(MANTISSA_ZERO);
        UNROLL for (uint e = 0; e < 4; e++) {
            sum += dotPacked4x8EXT(int(xParts[i].front[e]), int(w.front[e]));
            sum += dotPacked4x8EXT(int(xParts[i].back[e]), int(w.back[e]));
        }
        precise float exact = intBitsToFloat(sum) - MANTISSA_ZERO;
        sums[i * PART_N + j] = fma(exact, xParts[i].scale * w.scale, sums[i * PART_N + j]);
    }
}

void finishRow(uint i) {
    EACH_OF_2(four, PART_N / 4, uint at = i * PART_N + 4 * four;
              finishScaledFour(i * THREADS_M + mine.x, 4 * (four * THREADS_N + mine.y),
                               vec4(sums[at], sums[at + 1], sums[at + 2], sums[at + 3])))
}

void main() {
    if (!findTile()) return;
    mine = placeInGrid(THREADS_N);
    wChunk = gl_LocalInvocationIndex;
    xChunk = THREADS - 1 - gl_LocalInvocationIndex;
    nextW = Chunk(uvec4(0), uvec4(0), 0, 0);
    UNROLL for (uint i = 0; i < 4; i++) nextX[i] = uvec4(0);
    fetchTiles(tile.kFirst);
    float gain = gainOf(weightExponent(wChunk % TILE_N));
    loadTable();
    loadWeightShifts();
    loadActivationShifts();
    UNROLL for (uint i = 0; i < PART_M * PART_N; i++) sums[i] = 0;
    [[dont_unroll]] for (uint k = tile.kFirst; k < tile.kEnd; k += TILE_K) {
        barrier();
        stageTiles(gain);
        fetchTiles(k + TILE_K < tile.kEnd ? k + TILE_K : k);
        barrier();
        [[dont_unroll]] for (uint chunk = 0; chunk < ROW_CHUNKS; chunk++) {
            UNROLL for (uint i = 0; i < PART_M; i++) xParts[i] = roundedAt(chunk * TILE_M + i * THREADS_M + mine.x);
            EACH_OF_8(j, PART_N, multiplyColumn(chunk, j))
        }
    }
    EACH_OF_8(i, PART_M, finishRow(i))
}
