#version 460
// The packed path, for GPUs with no matrix units: one instruction multiplies two pairs of float16 values. A float16
// sum takes only eight terms before it is added to a float32 one, which keeps the accuracy contract.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"
#include "weights/weights.glsl"

layout(constant_id = 1) const uint TILE_M = 64;
layout(constant_id = 2) const uint TILE_N = 64;
layout(constant_id = 3) const uint TILE_K = 32;
layout(constant_id = 4) const uint PART_M = 4;  // one invocation's part of the tile; up to 8
layout(constant_id = 5) const uint PART_N = 4;  // 4 or 8

const uint THREADS_M = TILE_M / PART_M, THREADS_N = TILE_N / PART_N, LEAST_PIECES = 1;

// An invocation's columns come in fours, but its neighbours must find theirs in neighbouring rows of the tile.
#define W_PLACE(j) ((j) % 4 * (TILE_N / 4) + (j) / 4)
// Exchanging neighbouring words puts the two factors of a product in different register banks.
#define W_WORDS(words) (words).yxwz
#include "matmul/matmul.glsl"
#include "matmul/scaled_tile.glsl"
#include "matmul/shared_tiles.glsl"

uvec2 mine;  // this invocation's first row, and its first four columns
uvec4 xFronts[PART_M], xBacks[PART_M];
float sums[PART_M * PART_N];
f16vec2 earlier[PART_M * PART_N];  // of the first half of a chunk

f16vec2 addFour(uvec4 a, uvec4 b, f16vec2 sum, uint first) {
    UNROLL for (uint i = first; i < 4; i++) sum = fma(unpackFloat2x16(a[i]), unpackFloat2x16(b[i]), sum);
    return sum;
}

void multiplyColumn(uint wAt, uint j, bool isSecondHalf) {
    uint at = wAt + (j % 4 * (TILE_N / 4) + j / 4 * THREADS_N) * PITCH;
    uvec4 front = W_WORDS(tiles[at]), back = W_WORDS(tiles[at + 1]);
    UNROLL for (uint i = 0; i < PART_M; i++) {
        f16vec2 first = unpackFloat2x16(xFronts[i].x) * unpackFloat2x16(front.x);
        f16vec2 sum = addFour(xBacks[i], back, addFour(xFronts[i], front, first, 1), 0);
        if (isSecondHalf) {
            f16vec2 both = earlier[i * PART_N + j] + sum;
            sums[i * PART_N + j] += float(both.x + both.y);
        } else {
            earlier[i * PART_N + j] = sum;
        }
    }
}

void multiplyHalf(uint start, bool isSecondHalf) {
    UNROLL for (uint i = 0; i < PART_M; i++) {
        xFronts[i] = tiles[start + (i * THREADS_M + mine.x) * PITCH];
        xBacks[i] = tiles[start + (i * THREADS_M + mine.x) * PITCH + 1];
    }
    EACH_OF_8(j, PART_N, multiplyColumn(start + W_AT + mine.y * PITCH, j, isSecondHalf))
}

void finishRow(uint i) {
    EACH_OF_2(four, PART_N / 4, uint at = i * PART_N + 4 * four;
              finishScaledFour(i * THREADS_M + mine.x, 4 * (four * THREADS_N + mine.y),
                               vec4(sums[at], sums[at + 1], sums[at + 2], sums[at + 3])))
}

void main() {
    if (!findTile()) return;
    mine = placeInGrid(THREADS_N);
    startTiles();
    UNROLL for (uint i = 0; i < PART_M * PART_N; i++) sums[i] = 0;
    [[dont_unroll]] for (uint k = tile.kFirst; k < tile.kEnd; k += TILE_K) {
        uint start = readyTiles(k);
        [[dont_unroll]] for (uint piece = 0; piece < ROW_PIECES; piece += 4) {
            multiplyHalf(start + piece, false);
            multiplyHalf(start + piece + 2, true);
        }
    }
    EACH_OF_8(i, PART_M, finishRow(i))
}
