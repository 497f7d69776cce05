#version 460
// The pass before a float16 product: scales each row of x by its own power of two, narrows it, and pads it with
// zeros. With ORDER == NOWHERE it only finds the exponents, which is what dense weights need.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"
#include "matmul/scales.glsl"

// As in vkgemm/_plan/matmul/narrowing.py. A lane takes 1, 2 or 4 neighbouring pieces, as in pieceOfShare.
const uint NOWHERE = 0, ROW_MAJOR = 1, LANES_OF_1 = 2, LANES_OF_2 = 3, LANES_OF_4 = 4;

layout(constant_id = 1) const uint X_TYPE = F32;
layout(constant_id = 2) const uint ORDER = ROW_MAJOR;
layout(constant_id = 3) const uint PEAK_ROWS = 1;
layout(constant_id = 4) const bool SORTED = false;  // by expert; a batch is then the pairs that share one row of x
// The orders for lanes interleave this many rows. Tables for MOVE_BITS give an element's place among 128 columns of
// them, as `Interleaving` in vkgemm/_plan/atom.py.
layout(constant_id = 5) const uint INTERLEAVED = 8;
layout(constant_id = 6) const uint ROW_TABLE = 0x765;
layout(constant_id = 7) const uint K_TABLE = 0x9843210;
layout(constant_id = 8) const bool KEEPS_PIECES = true;

layout(push_constant) uniform Arguments {
    Address x, narrowed, exponents, rowOfPair, scales;
    uint rows, k, paddedK, xStride;
    uint batchRows, xBatchRows, narrowedBatchRows;
} p;

#include "matmul/row_peaks.glsl"

// An invocation's first pieces stay in its registers. Only longer rows are read twice.
const uint HELD = 4;

uint pieceOfSlot(uint slot) {
    if (ORDER == LANES_OF_4) return (slot & ~15u) + slot % 4 * 4 + slot / 4 % 4;
    if (ORDER == LANES_OF_2) return (slot & ~7u) + slot % 4 * 2 + slot / 4 % 2;
    return slot;
}

// Slots move only within a block of scales.
Eight valuesOf(uint row, uint slot, DensePiece bits) {
    Eight values = widenEight(bits, X_TYPE);
    return X_SCALING < ROW_BLOCKS ? values : values * blockScale(p.scales, X_SCALING, row, slot * 8, p.k);
}

void storeSlot(uint row, uint slot, DensePiece bits, float gain) {
    if (slot >= p.paddedK / 8) return;
    uvec4 words = packEight(amplified(valuesOf(row, slot, bits), gain));
    if (ORDER == ROW_MAJOR) {
        Words4Out(rowAddress(p.narrowed, row, p.paddedK, F16)).at[slot] = words;
        return;
    }
    Address start = rowAddress(p.narrowed, row - row % INTERLEAVED, p.paddedK, F16);
    uint at = slot / 16 * 128 * INTERLEAVED + MOVE_BITS(row % INTERLEAVED, ROW_TABLE) + MOVE_BITS(slot, K_TABLE >> 12);
    if (KEEPS_PIECES) {
        Words4Out(start).at[at / 8] = words;
        return;
    }
    UNROLL for (uint i = 0; i < 8; i++)
        ShortsOut(start).at[at + MOVE_BITS(i, K_TABLE)] = uint16_t(words[i / 2] >> i % 2 * 16);
}

void main() {
    if (groupIndex() * PEAK_ROWS >= p.rows) return;
    uint wanted = groupIndex() * PEAK_ROWS + peakRow(), index = min(wanted, p.rows - 1);
    uint batch = index < p.batchRows ? 0 : index / p.batchRows, inBatch = index - batch * p.batchRows;
    uint pieces = ceilDiv(p.k, 8), firstUnheld = peakLane() + HELD * ROW_THREADS;
    Address source = rowAddress(p.x, batch * p.xBatchRows + (SORTED ? 0 : inBatch), p.xStride, X_TYPE);
    uint row = SORTED ? Words(p.rowOfPair).at[index] : batch * p.narrowedBatchRows + inBatch;

    DensePiece held[HELD];
    float peak = 0;
    UNROLL for (uint i = 0; i < HELD; i++)
        held[i] = fetchOrZero(source, pieceOfSlot(peakLane() + i * ROW_THREADS), pieces, X_TYPE);
    UNROLL for (uint i = 0; i < HELD; i++)
        peak = max(peak, peakOf(valuesOf(row, peakLane() + i * ROW_THREADS, held[i])));
    [[dont_unroll]] for (uint piece = firstUnheld; piece < pieces; piece += ROW_THREADS)
        peak = max(peak, peakOf(valuesOf(row, piece, fetchDense(source, piece, X_TYPE))));
    uint exponent = rowExponent(exponentOf(peak));
    if (wanted >= p.rows) return;
    if (peakLane() == 0) storeField(p.exponents, row, 1, uvec4(exponent));
    if (ORDER == NOWHERE) return;

    UNROLL for (uint i = 0; i < HELD; i++) storeSlot(row, peakLane() + i * ROW_THREADS, held[i], gainOf(exponent));
    [[dont_unroll]] for (uint slot = firstUnheld; slot < p.paddedK / 8; slot += ROW_THREADS)
        storeSlot(row, slot, fetchOrZero(source, pieceOfSlot(slot), pieces, X_TYPE), gainOf(exponent));
}
