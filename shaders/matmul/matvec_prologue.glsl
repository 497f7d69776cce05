// The prologue of matvec.comp. Every workgroup repeats it, so it pays only for small weights, such as a router's.
// It is a variant of its own: even when a constant turns it off, it costs two rows a sixth of their speed on NVIDIA.
#include "lib/prologue.glsl"
#include "matmul/prologue_options.glsl"

shared vec3 subgroupSquares[TILE_M * PARTIAL_SUMS];
shared Norm norms[TILE_M];

// The whole workgroup must call it.
void findNorms() {
    UNROLL for (uint i = 0; i < TILE_M; i++) {
        vec3 sums = vec3(0);
        for (uint first = 0; first < ceilDiv(K, 8); first += THREADS) {
            uint piece = first + gl_LocalInvocationIndex;
            Eight values = loadEight(givenRow(i, X_TYPE), min(piece, ceilDiv(K, 8) - 1), X_TYPE);
            sums += piece * 8 < K ? squareSums(values) : vec3(0);
        }
        sums = subgroupAdd(sums);
        if (subgroupElect()) subgroupSquares[gl_SubgroupID * TILE_M + i] = sums;
    }
    barrier();
    if (gl_LocalInvocationIndex < TILE_M) {
        vec3 sums = vec3(0);
        for (uint part = 0; part < gl_NumSubgroups; part++) sums += subgroupSquares[part * TILE_M + gl_LocalInvocationIndex];
        norms[gl_LocalInvocationIndex] = normOf(sums / float(K), uintBitsToFloat(EPS_BITS));
    }
    barrier();
}

Eight givenPiece(uint i, uint piece) {
    Address row = givenRow(i, X_TYPE);
    Eight values = loadEight(row, piece, X_TYPE);
    if (PROLOGUE == GATE) values = gated(loadEight(prologueOf(row), piece, PROLOGUE_TYPE), values);
    if (PROLOGUE == RMS_NORM) values = normalized(values, loadEight(prologueOf(row), piece, PROLOGUE_TYPE), norms[i]);
    return values;
}
