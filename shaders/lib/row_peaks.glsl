// Finds the exponents (exponents.glsl) of PEAK_ROWS dense rows at once, with whole subgroups on each row.

const uint ROW_THREADS = THREADS / PEAK_ROWS;
const uint LOADS_IN_FLIGHT = 4;

shared uint subgroupPeaks[THREADS / 4];

uint flatInvocation() { return gl_SubgroupID * gl_SubgroupSize + gl_SubgroupInvocationID; }
uint peakRow() { return flatInvocation() / ROW_THREADS; }
uint peakLane() { return flatInvocation() % ROW_THREADS; }

// The exponent of pieces [first, end) of this invocation's row. The whole workgroup must call it.
uint rowExponent(Address row, uint first, uint end, uint type) {
    uint exponent = 0;
    for (uint piece = first + peakLane(); piece < end; piece += LOADS_IN_FLIGHT * ROW_THREADS) {
        UNROLL for (uint i = 0; i < LOADS_IN_FLIGHT; i++)
            exponent = max(exponent, exponentOf(loadEight(row, min(piece + i * ROW_THREADS, end - 1), type)));
    }
    exponent = subgroupMax(exponent);
    if (subgroupElect()) subgroupPeaks[gl_SubgroupID] = exponent;
    barrier();
    uint subgroups = ROW_THREADS / gl_SubgroupSize;
    for (uint i = gl_SubgroupInvocationID; i < subgroups; i += gl_SubgroupSize)
        exponent = max(exponent, subgroupPeaks[peakRow() * subgroups + i]);
    return subgroupMax(exponent);
}

// A piece in float16, and zeros past the row's end.
uvec4 narrowedPiece(Address row, uint piece, uint end, uint type, float gain) {
    uvec4 words = packEight(loadEight(row, min(piece, end - 1), type) * gain);
    return piece < end ? words : uvec4(0);
}
