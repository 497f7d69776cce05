#version 460
// Sorts the (token, expert) pairs by expert, and lists the tiles that the product must run. It is one workgroup,
// which counts, scans and scatters a window of experts at a time, so there is no cap on experts or pairs.
// The order within an expert varies from run to run, but a row's result does not depend on its place.
#include "lib/common.glsl"

layout(push_constant) uniform Arguments {
    Address ids;
    Address tiles;  // (expert, first sorted row, rows, 0); unused ones have no rows
    Address pairOfRow, rowOfPair;  // the products find the first straight after the tiles
    uint pairs, experts, tileRows, mostTiles, rowMultiple;
} p;

shared uint counts[THREADS];
shared uvec2 totals[2 * THREADS];  // rows and tiles

// Ids out of range share one more expert, whose rows become zeros.
uint expertOf(uint pair) { return min(Words(p.ids).at[pair], p.experts); }

// The sum over this invocation and those before it. `all` is the sum over every one.
uvec2 scan(uvec2 own, out uvec2 all) {
    uint me = gl_LocalInvocationIndex, side = 0;
    for (uint reach = 1; reach <= THREADS; reach *= 2) {
        side ^= THREADS;
        totals[side + me] = own;
        barrier();
        if (me >= reach) own += totals[side + me - reach];
    }
    all = totals[side + THREADS - 1];
    return own;
}

void main() {
    uint me = gl_LocalInvocationIndex;
    uvec2 done = uvec2(0);
    for (uint first = 0; first <= p.experts; first += THREADS) {
        counts[me] = 0;
        barrier();
        for (uint pair = me; pair < p.pairs; pair += THREADS)
            if (expertOf(pair) - first < THREADS) atomicAdd(counts[expertOf(pair) - first], 1);
        barrier();

        // Each expert's rows start on a multiple of those that narrow_rows.comp interleaves.
        uint rows = counts[me];
        uvec2 own = uvec2(ceilDiv(rows, p.rowMultiple) * p.rowMultiple, ceilDiv(rows, p.tileRows)), all;
        uvec2 start = done + scan(own, all) - own;
        done += all;
        counts[me] = start.x;
        for (uint i = 0; i < own.y; i++) {
            uint skipped = i * p.tileRows;
            Words4Out(p.tiles).at[start.y + i] =
                uvec4(first + me, start.x + skipped, min(rows - skipped, p.tileRows), 0);
        }
        barrier();

        for (uint pair = me; pair < p.pairs; pair += THREADS) {
            if (expertOf(pair) - first >= THREADS) continue;
            uint row = atomicAdd(counts[expertOf(pair) - first], 1);
            WordsOut(p.pairOfRow).at[row] = pair;
            WordsOut(p.rowOfPair).at[pair] = row;
        }
        barrier();
    }
    for (uint i = done.y + me; i < p.mostTiles; i += THREADS) Words4Out(p.tiles).at[i] = uvec4(0);
}
