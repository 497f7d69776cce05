#version 460
// The matvec path for int8: all the invocations go along a few rows of w together, sixteen elements each.
#include "lib/common.glsl"

layout(constant_id = 1) const uint TILE_M = 1;  // up to 8
layout(constant_id = 2) const uint TILE_N = 4;  // up to 8
layout(constant_id = 5) const uint SUBGROUP_SIZE = 4;  // at least

#include "integer/integers.glsl"

const uint TILE_SIZE = TILE_M * TILE_N;

shared Total partialTotals[THREADS / SUBGROUP_SIZE * TILE_SIZE];

Total totals[TILE_SIZE];
uint zeros[TILE_N];
uvec4 w[TILE_N];

void multiplyRow(uint i, uint sixteen) {
    uvec4 x = fetchX(i, sixteen);
    UNROLL for (uint j = 0; j < TILE_N; j++) {
        int sum = addDot(x.w, w[j].w, addDot(x.z, w[j].z, addDot(x.y, w[j].y, addDot(x.x, w[j].x, 0))));
        totals[i * TILE_N + j] = addTotals(totals[i * TILE_N + j], totalOf(sum, i, j, sixteen * 16));
    }
}

void main() {
    if (!findTile()) return;
    UNROLL for (uint e = 0; e < TILE_SIZE; e++) totals[e] = 0;
    UNROLL for (uint j = 0; j < TILE_N; j++) zeros[j] = wholeZero(j);
    uint end = ceilDiv(tile.kEnd, 16);
    [[dont_unroll]] for (uint sixteen = tile.kFirst / 16 + gl_LocalInvocationIndex; sixteen < end; sixteen += THREADS) {
        EACH_OF_8(j, TILE_N, w[j] = fetchW(j, sixteen, zeros[j]))
        EACH_OF_8(i, TILE_M, multiplyRow(i, sixteen))
    }

    UNROLL for (uint e = 0; e < TILE_SIZE; e++) {
        Total total = BLOCKED ? floatBitsToInt(subgroupAdd(intBitsToFloat(totals[e]))) : subgroupAdd(totals[e]);
        if (subgroupElect()) partialTotals[gl_SubgroupID * TILE_SIZE + e] = total;
    }
    barrier();
    for (uint e = gl_LocalInvocationIndex; e < TILE_SIZE; e += THREADS) {
        Total total = 0;
        for (uint i = 0; i < gl_NumSubgroups; i++) total = addTotals(total, partialTotals[i * TILE_SIZE + e]);
        finishTotal(e / TILE_N, e % TILE_N, total);
    }
}
