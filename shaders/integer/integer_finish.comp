#version 460
// Adds the totals of a split k, in 64 bits if they are integers, and scales them. They are [splits, m, n].
#include "lib/common.glsl"

const uint TILE_M = 1, TILE_N = THREADS;

#include "integer/integers.glsl"

void main() {
    uint j = gl_LocalInvocationIndex;
    if (!findTile() || !isInTile(0, j)) return;
    int64_t exact = 0;
    Total blocks = 0;
    for (uint split = 0; split < ceilDiv(K, p.splitLength); split++) {
        Total total = int(Words(rowAddress(p.totals, split * p.m + tile.xRow, p.n, I32)).at[tile.column + j]);
        if (BLOCKED) blocks = addTotals(blocks, total);
        else exact += total;
    }
    finishTileOne(0, j, finalValue(0, j, BLOCKED ? intBitsToFloat(blocks) : float(exact)));
}
