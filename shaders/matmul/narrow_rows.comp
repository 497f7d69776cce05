#version 460
// The pass before a float16 product: scales each row of x by its own power of two, narrows it, and pads it with
// zeros. With ORDER == NOWHERE it only finds the exponents, which is what dense weights need.
// It also takes the product's prologue, which saves a pass over x.
// The BYTES variant rounds to int8 instead, for matmul_bytes.comp. A row's scales follow its bytes.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"
#include "lib/prologue.glsl"
#include "matmul/prologue_options.glsl"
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
// Whether a row with NaN gets the exponent of infinity. `rebiasedBfloats` must not meet one.
layout(constant_id = 9) const bool MARKS_NAN = false;

layout(push_constant) uniform Arguments {
    Address x, narrowed, exponents, rowOfPair, scales, prologue;
    uint rows, k, paddedK, xStride;
    uint batchRows, xBatchRows, narrowedBatchRows;
} p;

#include "matmul/row_peaks.glsl"

// An invocation's first pieces stay in its registers. Only longer rows are read twice.
layout(constant_id = 10) const uint HELD = 4;  // up to 4
layout(constant_id = 11) const bool HOLDS_ALL = false;

uint pieceOfSlot(uint slot) {
    if (ORDER == LANES_OF_4) return (slot & ~15u) + slot % 4 * 4 + slot / 4 % 4;
    if (ORDER == LANES_OF_2) return (slot & ~7u) + slot % 4 * 2 + slot / 4 % 2;
    return slot;
}

shared vec3 subgroupSquares[PROLOGUE == RMS_NORM ? THREADS / 4 : 1];

// A piece of x, and the prologue's operand for it.
struct Fetched { DensePiece x, operand; };

Address source;
uint pieces;
Norm norm = Norm(1, 1, 1);

Fetched fetch(uint piece) {
    return Fetched(fetchOrZero(source, piece, pieces, X_TYPE),
                   PROLOGUE == NO_PROLOGUE ? ZERO_PIECE : fetchOrZero(prologueOf(source), piece, pieces, PROLOGUE_TYPE));
}

// From this invocation's sums of squares. The whole workgroup must call it.
Norm rowNorm(vec3 sums) {
    sums = subgroupAdd(sums);
    if (subgroupElect()) subgroupSquares[gl_SubgroupID] = sums;
    barrier();
    uint subgroups = ROW_THREADS / gl_SubgroupSize;
    sums = vec3(0);
    for (uint i = gl_SubgroupInvocationID; i < subgroups; i += gl_SubgroupSize)
        sums += subgroupSquares[peakRow() * subgroups + i];
    return normOf(subgroupAdd(sums) / float(p.k), uintBitsToFloat(EPS_BITS));
}

// Slots move only within a block of scales.
Eight valuesOf(uint row, uint slot, Fetched bits) {
    Eight values = widenEight(bits.x, X_TYPE), operand = widenEight(bits.operand, PROLOGUE_TYPE);
    if (PROLOGUE != NO_PROLOGUE) return PROLOGUE == GATE ? gated(operand, values) : normalized(values, operand, norm);
    return X_SCALING < ROW_BLOCKS ? values : values * blockScale(p.scales, X_SCALING, row, slot * 8, p.k);
}

float largest(Eight values) {
    bool hasNaN = false;
    UNROLL for (uint i = 0; MARKS_NAN && i < 8; i++) hasNaN = hasNaN || isNaN(values[i / 4][i % 4]);
    return hasNaN ? -MINUS_INFINITY : peakOf(values);
}

#ifdef BYTES
#include "matmul/rounded_chunks.glsl"

// Four neighbouring invocations hold a chunk.
void storeSlot(uint row, uint slot, Eight values, float gain) {
    values = amplified(values, gain);
    uint size = 0;
    UNROLL for (uint i = 0; i < 8; i++) size = max(size, sizeOfValue(values[i / 4][i % 4]));
    size = max(size, subgroupShuffleXor(size, 1));
    size = max(size, subgroupShuffleXor(size, 2));
    if (slot >= p.paddedK / 8) return;
    Address start = rowAddress(p.narrowed, row, p.paddedK, F16);
    Words2Out(start).at[slot] = pieceBytes(values, size);
    if (slot % 4 == 0) WordsOut(start + p.paddedK).at[slot / 4] = floatBitsToUint(chunkScale(size));
}
#else
void storeSlot(uint row, uint slot, Eight values, float gain) {
    if (slot >= p.paddedK / 8) return;
    uvec4 words = packEight(amplified(values, gain));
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
#endif

void main() {
    if (groupIndex() * PEAK_ROWS >= p.rows) return;
    uint wanted = groupIndex() * PEAK_ROWS + peakRow(), index = min(wanted, p.rows - 1);
    uint batch = index < p.batchRows ? 0 : index / p.batchRows, inBatch = index - batch * p.batchRows;
    uint firstUnheld = peakLane() + HELD * ROW_THREADS;
    pieces = ceilDiv(p.k, 8);
    source = rowAddress(p.x, batch * p.xBatchRows + (SORTED ? 0 : inBatch), p.xStride, X_TYPE);
    uint row = SORTED ? Words(p.rowOfPair).at[index] : batch * p.narrowedBatchRows + inBatch;

    Fetched fetched[HELD];
    UNROLL for (uint i = 0; i < HELD; i++) fetched[i] = fetch(pieceOfSlot(peakLane() + i * ROW_THREADS));
    if (PROLOGUE == RMS_NORM) {
        vec3 sums = vec3(0);
        UNROLL for (uint i = 0; i < HELD; i++) sums += squareSums(widenEight(fetched[i].x, X_TYPE));
        [[dont_unroll]] for (uint piece = firstUnheld; !HOLDS_ALL && piece < pieces; piece += ROW_THREADS)
            sums += squareSums(loadEight(source, piece, X_TYPE));
        norm = rowNorm(sums);
    }
    Eight held[HELD];
    float peak = 0;
    EACH_OF_4(i, HELD, held[i] = valuesOf(row, peakLane() + i * ROW_THREADS, fetched[i]); peak = max(peak, largest(held[i])))
    [[dont_unroll]] for (uint piece = firstUnheld; !HOLDS_ALL && piece < pieces; piece += ROW_THREADS)
        peak = max(peak, largest(valuesOf(row, piece, fetch(piece))));
    uint exponent = rowExponent(exponentOf(peak));
    if (wanted >= p.rows) return;
    if (peakLane() == 0) storeField(p.exponents, row, 1, uvec4(exponent));
    if (ORDER == NOWHERE) return;

    UNROLL for (uint i = 0; i < HELD; i++) storeSlot(row, peakLane() + i * ROW_THREADS, held[i], gainOf(exponent));
    [[dont_unroll]] for (uint slot = firstUnheld; !HOLDS_ALL && slot < p.paddedK / 8; slot += ROW_THREADS)
        storeSlot(row, slot, valuesOf(row, slot, fetch(pieceOfSlot(slot))), gainOf(exponent));
}
