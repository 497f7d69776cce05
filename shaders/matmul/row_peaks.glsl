// Finds the exponents (exponents.glsl) of PEAK_ROWS dense rows at once, with whole subgroups on each row.

const uint ROW_THREADS = THREADS / PEAK_ROWS;

shared uint subgroupPeaks[THREADS / 4];

uint flatInvocation() { return gl_SubgroupID * gl_SubgroupSize + gl_SubgroupInvocationID; }
uint peakRow() { return PEAK_ROWS > 1 ? flatInvocation() / ROW_THREADS : 0; }
uint peakLane() { return flatInvocation() % ROW_THREADS; }

DensePiece fetchOrZero(Address row, uint piece, uint end, uint type) {
    return piece < end ? fetchDense(row, piece, type) : ZERO_PIECE;
}

// The exponent of this invocation's row, given that of its own pieces. The whole workgroup must call it.
uint rowExponent(uint exponent) {
    exponent = subgroupMax(exponent);
    if (subgroupElect()) subgroupPeaks[gl_SubgroupID] = exponent;
    barrier();
    uint subgroups = ROW_THREADS / gl_SubgroupSize;
    for (uint i = gl_SubgroupInvocationID; i < subgroups; i += gl_SubgroupSize)
        exponent = max(exponent, subgroupPeaks[peakRow() * subgroups + i]);
    return subgroupMax(exponent);
}
