#version 460
// The plain path for int8: tiles in shared memory, and a block of exact sums in each invocation's registers.
#include "lib/common.glsl"

layout(constant_id = 1) const uint TILE_M = 64;
layout(constant_id = 2) const uint TILE_N = 64;
layout(constant_id = 4) const uint PART_M = 4;  // one invocation's part, which is spread over the tile
layout(constant_id = 5) const uint PART_N = 4;

#include "integer/integers.glsl"
#include "integer/integer_tiles.glsl"

const uint THREADS_M = TILE_M / PART_M, THREADS_N = TILE_N / PART_N, PART = PART_M * PART_N;

uint myRow(uint e) { return e / PART_N * THREADS_M + gl_LocalInvocationIndex / THREADS_N; }
uint myColumn(uint e) { return e % PART_N * THREADS_N + gl_LocalInvocationIndex % THREADS_N; }

void main() {
    if (!findTile()) return;
    Total totals[PART];
    UNROLL for (uint e = 0; e < PART; e++) totals[e] = 0;
    fetchTiles(tile.kFirst);

    [[dont_unroll]] for (uint first = tile.kFirst; first < tile.kEnd; first = stretchEnd(first)) {
        int sums[PART];
        UNROLL for (uint e = 0; e < PART; e++) sums[e] = 0;
        [[dont_unroll]] for (uint k = first; k < stretchEnd(first); k += TILE_K) {
            advanceTiles(k);
            [[dont_unroll]] for (uint eight = 0; eight < TILE_K / 8; eight++) {
                UNROLL for (uint e = 0; e < PART; e++) {
                    uvec2 x = xTile[myRow(e) * PITCH + eight], w = wTile[myColumn(e) * PITCH + eight];
                    sums[e] = addDot(x.y, w.y, addDot(x.x, w.x, sums[e]));
                }
            }
        }
        UNROLL for (uint e = 0; e < PART; e++) {
            Total total = totalOf(sums[e], myRow(e), myColumn(e), first);
            totals[e] = BLOCKED ? addTotals(totals[e], total) : total;
        }
    }
    UNROLL for (uint e = 0; e < PART; e++) finishTotal(myRow(e), myColumn(e), totals[e]);
}
