#version 460
// The packed path with accumulate="int32": one instruction multiplies four pairs of bytes. x comes rounded from
// narrow_rows.comp, and each chunk of w is rounded as it enters shared memory.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"
#include "weights/weights.glsl"

layout(constant_id = 1) const uint TILE_M = 64;
layout(constant_id = 2) const uint TILE_N = 64;
layout(constant_id = 3) const uint TILE_K = 32;  // or 64
layout(constant_id = 4) const uint PART_M = 4;  // one invocation's part of the tile; up to 8
layout(constant_id = 5) const uint PART_N = 4;  // 4 or 8

#include "matmul/matmul.glsl"
#include "matmul/rounded_chunks.glsl"
#include "matmul/scaled_tile.glsl"

const uint THREADS_M = TILE_M / PART_M, THREADS_N = TILE_N / PART_N, ROW_CHUNKS = TILE_K / 32;
const uint X_CHUNKS = TILE_M * ROW_CHUNKS, W_CHUNKS = TILE_N * ROW_CHUNKS;  // each at most THREADS

struct Rounded { uvec4 front, back; float scale; };

shared uvec4 fronts[X_CHUNKS + W_CHUNKS], backs[X_CHUNKS + W_CHUNKS];
shared float scales[X_CHUNKS + W_CHUNKS];

// The first invocations bring w, and the last ones x.
uint wChunk, xChunk;
Rounded nextX;
Chunk nextW;
uvec2 mine;  // this invocation's first row, and its first four columns
Rounded wParts[PART_N];
float sums[PART_M * PART_N];

Rounded roundedWeights(float gain) {
    Eight pieces[4];
    EACH_OF_4(i, 4, pieces[i] = decodeShare(nextW, i, gain))
    float peak = 0;
    UNROLL for (uint i = 0; i < 32; i++) peak = max(peak, abs(pieces[i / 8][i / 4 % 2][i % 4]));
    // `max` may drop a NaN. One comes only from a scale, which at least sixteen weights share.
    uint size = max(sizeOfValue(peak), max(sizeOfValue(pieces[0][0].x), sizeOfValue(pieces[2][0].x)));
    return Rounded(uvec4(pieceBytes(pieces[0], size), pieceBytes(pieces[1], size)),
                   uvec4(pieceBytes(pieces[2], size), pieceBytes(pieces[3], size)), chunkScale(size));
}

void fetchTiles(uint k) {
    if (wChunk < W_CHUNKS) {
        uint chunk = k / 32 + wChunk / TILE_N;
        nextW = fetchShare(tileWeightRow(wChunk % TILE_N), chunk / 4, chunk % 4);
    }
    if (xChunk < X_CHUNKS) {
        Address row = rowAddress(p.x, tile.xRow + min(xChunk % TILE_M, tile.rows - 1), p.xStride, F16);
        uint chunk = k / 32 + xChunk / TILE_M;
        Words4 bytes = Words4(row + 32 * chunk);
        nextX = Rounded(bytes.at[0], bytes.at[1], loadOne(row + p.xStride, chunk, F32));
    }
}

// An invocation's columns come in fours, but its neighbours must find theirs side by side.
uint wPlace(uint chunk, uint j) { return X_CHUNKS + chunk * TILE_N + j % 4 * (TILE_N / 4) + j / 4; }

void stage(uint at, Rounded chunk) {
    fronts[at] = chunk.front;
    backs[at] = chunk.back;
    scales[at] = chunk.scale;
}

Rounded roundedAt(uint at) { return Rounded(fronts[at], backs[at], scales[at]); }

void multiplyRow(uint chunk, uint i) {
    Rounded x = roundedAt(chunk * TILE_M + i * THREADS_M + mine.x);
    UNROLL for (uint j = 0; j < PART_N; j++) {
        int sum = floatBitsToInt(MANTISSA_ZERO);
        UNROLL for (uint e = 0; e < 4; e++) {
            sum += dotPacked4x8EXT(int(x.front[e]), int(wParts[j].front[e]));
            sum += dotPacked4x8EXT(int(x.back[e]), int(wParts[j].back[e]));
        }
        // One step takes the integer out of the mantissa and scales it. Unfused, it is off by a unit or two at most.
        precise float zero = -MANTISSA_ZERO * x.scale;
        precise float scaled = fma(intBitsToFloat(sum), x.scale, zero);
        sums[i * PART_N + j] = fma(scaled, wParts[j].scale, sums[i * PART_N + j]);
    }
}

void multiplyChunk(uint chunk) {
    UNROLL for (uint j = 0; j < PART_N; j++) wParts[j] = roundedAt(wPlace(chunk, j % 4) + j / 4 * THREADS_N + mine.y);
    EACH_OF_8(i, PART_M, multiplyRow(chunk, i))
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
    nextX = Rounded(uvec4(0), uvec4(0), 0);
    fetchTiles(tile.kFirst);
    float gain = gainOf(weightExponent(wChunk % TILE_N));
    loadTable();
    loadWeightShifts();
    loadActivationShifts();
    UNROLL for (uint i = 0; i < PART_M * PART_N; i++) sums[i] = 0;
    [[dont_unroll]] for (uint k = tile.kFirst; k < tile.kEnd; k += TILE_K) {
        barrier();
        if (wChunk < W_CHUNKS) stage(wPlace(wChunk / TILE_N, wChunk % TILE_N), roundedWeights(gain));
        if (xChunk < X_CHUNKS) stage(xChunk, nextX);
        fetchTiles(k + TILE_K < tile.kEnd ? k + TILE_K : k);
        barrier();
        EACH_OF_2(chunk, ROW_CHUNKS, multiplyChunk(chunk))
    }
    EACH_OF_8(i, PART_M, finishRow(i))
}
