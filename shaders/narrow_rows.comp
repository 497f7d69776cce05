#version 460
// The pass before a float16 product: scales each row of x by its own power of two, narrows it, and pads it with
// zeros. With ORDER == NOWHERE it only finds the exponents, which is what dense weights need.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"

// As in vkgemm/_plan/matmul/narrowing.py. The lane orders match pieceOfShare for dense and for quantized weights.
const uint NOWHERE = 0, ROW_MAJOR = 1, LANES_DENSE = 2, LANES_QUANTIZED = 3;

layout(constant_id = 1) const uint X_TYPE = F32;
layout(constant_id = 2) const uint ORDER = ROW_MAJOR;
layout(constant_id = 3) const uint PEAK_ROWS = 1;

layout(push_constant) uniform Arguments {
    Address x, narrowed, exponents;
    uint rows, k, paddedK, xStride;
    uint batchRows, xBatchRows, narrowedBatchRows;
} p;

#include "lib/row_peaks.glsl"

void main() {
    if (groupIndex() * PEAK_ROWS >= p.rows) return;
    uint wanted = groupIndex() * PEAK_ROWS + peakRow(), index = min(wanted, p.rows - 1);
    uint batch = index / p.batchRows, inBatch = index % p.batchRows, pieces = ceilDiv(p.k, 8);
    Address source = rowAddress(p.x, batch * p.xBatchRows + inBatch, p.xStride, X_TYPE);
    uint exponent = rowExponent(source, 0, pieces, X_TYPE), row = batch * p.narrowedBatchRows + inBatch;
    if (wanted >= p.rows) return;
    if (peakLane() == 0) storeField(p.exponents, row, 1, uvec4(exponent));
    if (ORDER == NOWHERE) return;

    // Lane order interleaves eight rows, so that a subgroup's operand is 512 consecutive bytes.
    Address target = rowAddress(p.narrowed, ORDER == ROW_MAJOR ? row : row & ~7u, p.paddedK, F16);
    for (uint first = peakLane(); first < p.paddedK / 8; first += LOADS_IN_FLIGHT * ROW_THREADS) {
        uvec4 words[LOADS_IN_FLIGHT];
        UNROLL for (uint i = 0; i < LOADS_IN_FLIGHT; i++) {
            uint slot = first + i * ROW_THREADS;
            uint piece = ORDER == LANES_QUANTIZED ? (slot & ~15u) + slot % 4 * 4 + slot / 4 % 4 : slot;
            words[i] = narrowedPiece(source, piece, pieces, X_TYPE, gainOf(exponent));
        }
        UNROLL for (uint i = 0; i < LOADS_IN_FLIGHT; i++) {
            uint slot = first + i * ROW_THREADS;
            uint at = ORDER == ROW_MAJOR ? slot : slot / 4 * 32 + row % 8 * 4 + slot % 4;
            if (slot < p.paddedK / 8) Words4Out(target).at[at] = words[i];
        }
    }
}
