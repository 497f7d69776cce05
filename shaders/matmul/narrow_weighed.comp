#version 460
// As narrow_rows.comp, for weights that are stored across k. Those have an exponent for each k, which cannot be taken
// out of a sum, so it goes into that column of x first. A row's shift may then be past a byte, and is an int32.
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"

layout(constant_id = 1) const uint X_TYPE = F32;
// Each row of the result is then a (token, expert) pair, which has its expert's exponents and goes to its sorted place.
layout(constant_id = 2) const bool SORTED = false;
const uint PEAK_ROWS = 1;
const int SHIFT_BIAS = 512;  // makes every shift positive

layout(push_constant) uniform Arguments {
    Address x, wExponents, narrowed, shifts, ids, rowOfPair;
    uint rows, k, paddedK, xStride, wFirstRow, experts, expertRows, pairsPerRow;
} p;

#include "matmul/row_peaks.glsl"

uint firstWeightRow = 0;

// From 1 to 2, unless it is zero or not finite. Its power of two, with that of the weights' row, goes to `shift`.
float weighed(Eight values, uint piece, uint i, out int shift) {
    shift = shiftOf(uint(Bytes(p.wExponents).at[firstWeightRow + min(piece * 8 + i, p.k - 1)]));
    return takePower(values[i / 4][i % 4], shift);
}

void main() {
    uint row = groupIndex(), pieces = ceilDiv(p.k, 8);
    if (row >= p.rows) return;
    Address source = rowAddress(p.x, SORTED ? row / p.pairsPerRow : row, p.xStride, X_TYPE);
    firstWeightRow = p.wFirstRow + (SORTED ? Words(p.ids).at[row] % p.experts * p.expertRows : 0);
    if (SORTED) row = Words(p.rowOfPair).at[row];
    int highest = 0, shift;
    [[dont_unroll]] for (uint piece = peakLane(); piece < pieces; piece += THREADS) {
        Eight values = loadEight(source, piece, X_TYPE);
        UNROLL for (uint i = 0; i < 8; i++)
            if (exponentOf(weighed(values, piece, i, shift)) != 0) highest = max(highest, shift + SHIFT_BIAS);
    }
    int rowShift = max(int(rowExponent(uint(highest))) - SHIFT_BIAS - PEAK_POWER, -250);
    if (peakLane() == 0) WordsOut(p.shifts).at[row] = uint(rowShift);
    [[dont_unroll]] for (uint piece = peakLane(); piece < p.paddedK / 8; piece += THREADS) {
        Eight values = widenEight(fetchOrZero(source, piece, pieces, X_TYPE), X_TYPE);
        UNROLL for (uint i = 0; i < 8; i++) {
            float unit = weighed(values, piece, i, shift);
            values[i / 4][i % 4] = unit * powerOfTwo(shift - rowShift);
        }
        Words4Out(rowAddress(p.narrowed, row, p.paddedK, F16)).at[piece] = packEight(values);
    }
}
