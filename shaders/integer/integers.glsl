// What the int8 product kernels share. They read sixteen elements at a time, from rows that are zero up to a
// multiple of that. w is bytes, or 2-bit codes with a scale and a zero for each row (TWO_BITS).
// A kernel defines TILE_M and TILE_N before it includes this file.
#define INTEGERS
#include "lib/elements.glsl"
#include "lib/exponents.glsl"
#include "matmul/scales.glsl"
#include "weights/weights.glsl"
#include "matmul/matmul.glsl"

layout(constant_id = 37) const bool PARTIAL = false;  // k is split, and integer_finish.comp adds the totals
const bool BLOCKED = X_SCALING >= ROW_BLOCKS || W_SCALING >= ROW_BLOCKS;

uvec4 fetchBytes(Address row, uint sixteen) { return sixteen * 16 < K ? Words4(row).at[sixteen] : uvec4(0); }

uvec4 fetchX(uint i, uint sixteen) { return fetchBytes(givenRow(i, I8), sixteen); }

#ifdef TWO_BITS

Piece rowHeader(uint j) { return fetchPiece(tileWeightRow(j), 0); }

uint wholeZero(uint j) { return uint(zeroParts(rowHeader(j)).x); }

uvec4 fetchW(uint j, uint sixteen, uint zero) {
    uint codes = fetchPiece(tileWeightRow(j), 2 * sixteen).low;
    // Each half word has every other code, so two of its nibbles make four neighbours.
    uvec4 nibbles = uvec4(codes) >> uvec4(0, 4, 8, 12) & 0x000F000Fu;
    nibbles = (nibbles | nibbles >> 8) & 0xFFFFu;
    uvec4 bytes = (nibbles | nibbles << 14) & 0x03030303u;
    return (bytes + (0x80u - zero) * 0x01010101u) ^ 0x80808080u;
}

// The zero's fraction cannot be an integer operand, so it multiplies the sum of x's row (integer_row_sums.comp).
float withRowHeader(uint i, uint j, float total, inout int shift) {
    uvec2 xSum = Words2(p.xSums).at[tile.xRow + min(i, tile.rows - 1)];
    float lack = zeroParts(rowHeader(j)).y * uintBitsToFloat(xSum.x);
    if (BLOCKED) lack = scaledResult(lack, rowScales(i, j), int(xSum.y));
    return (total - lack) * takePower(scale(rowHeader(j), 0), shift);
}

#else

uint wholeZero(uint j) { return 0; }
uvec4 fetchW(uint j, uint sixteen, uint zero) { return fetchBytes(tileWeightRow(j).start, sixteen); }
float withRowHeader(uint i, uint j, float total, inout int shift) { return total; }

#endif

int addDot(uint a, uint b, int sum) {
#ifdef DOT_PRODUCTS
    return sum + dotPacked4x8EXT(int(a), int(b));
#else
    UNROLL for (int at = 0; at < 32; at += 8) sum += bitfieldExtract(int(a), at, 8) * bitfieldExtract(int(b), at, 8);
    return sum;
#endif
}

// A total is the bits of an exact integer or, where scales vary along k, of a float.
#define Total int

Total addTotals(Total a, Total b) { return BLOCKED ? floatBitsToInt(intBitsToFloat(a) + intBitsToFloat(b)) : a + b; }

// Of a sum within the block that holds element `at`. A float total has every scale in it, since one operand's may
// be too large to go without the other's.
Total totalOf(int sum, uint i, uint j, uint at) {
    if (!BLOCKED) return sum;
    vec2 whole = rowScales(i, j);
    float xScale = X_SCALING >= ROW_BLOCKS ? givenScale(i, at) : whole.x;
    float wScale = W_SCALING >= ROW_BLOCKS ? weightScale(wRowOf(j), at) : whole.y;
    precise float both = xScale * wScale;
    return floatBitsToInt(float(sum) * both);
}

float finalValue(uint i, uint j, float total) {
    int shift = 0;
    total = withRowHeader(i, j, total, shift);
    return BLOCKED ? unscaleResult(total, shift) : finalSum(i, j, total, shift);
}

float valueOf(uint i, uint j, Total total) { return finalValue(i, j, BLOCKED ? intBitsToFloat(total) : float(total)); }

bool isInTile(uint i, uint j) { return i < tile.rows && (!RAGGED || tile.column + j < p.n); }

void finishTotal(uint i, uint j, Total total) {
    if (!isInTile(i, j)) return;
    if (PARTIAL) WordsOut(rowAddress(p.y, yRowOf(i), p.yStride, I32)).at[tile.column + j] = uint(total);
    else finishTileOne(i, j, valueOf(i, j, total));
}
