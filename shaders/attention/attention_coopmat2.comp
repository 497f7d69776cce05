#version 460
// FlashAttention-2 on workgroup-scope matrices: the softmax is row reductions and per-element functions, and tensor
// loads decode the keys and values through callbacks. A value that belongs to a row is kept in all of its columns.
#extension GL_NV_cooperative_matrix2 : require
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"

layout(constant_id = 1) const uint TILE_ROWS = 64;
layout(constant_id = 2) const uint TILE_KEYS = 64;

const uint SLICES = 1;

#include "attention/tile.glsl"
#include "attention/half_tiles.glsl"

const uint PADDED_D = K_PIECES * 8;

#define Floats(columns) coopmat<float, gl_ScopeWorkgroup, TILE_ROWS, columns, gl_MatrixUseAccumulator>
#define MatrixA(columns) coopmat<float16_t, gl_ScopeWorkgroup, TILE_ROWS, columns, gl_MatrixUseA>
#define MatrixB(rows, columns) coopmat<float16_t, gl_ScopeWorkgroup, rows, columns, gl_MatrixUseB>
#define ZeroPadded tensorLayoutNV<2, gl_CooperativeMatrixClampModeConstantNV>
#define ELEMENT const in uint row, const in uint column
#define COORDINATES const in UnusedBlock unused, const in uint block[2], const in uint inBlock[2]

layout(buffer_reference, buffer_reference_align = 16) readonly buffer Halves { float16_t at[]; };
layout(buffer_reference, buffer_reference_align = 16) readonly buffer UnusedBlock { uvec4 words; };

shared uint qExponents[TILE_ROWS];
shared Softmax finished[TILE_ROWS];
shared float rowFactors[TILE_ROWS];
shared Address rowTargets[TILE_ROWS];

uint tileKey;

float16_t elementOf(uvec4 piece, uint i) { return unpackFloat2x16(piece[i / 2 % 4])[i % 2]; }

float16_t decodeKey(COORDINATES) {
    uint piece = inBlock[1] / 8;
    return elementOf(decodeKv(fetchKey(tileKey + block[0], piece), piece, K_TYPE, gainOf(kExponent)), inBlock[1]);
}

float16_t decodeValue(COORDINATES) {
    uint piece = inBlock[1] / 8;
    DensePiece bits = fetchValue(tileKey + block[0], piece);
    return elementOf(decodeKv(bits, tile.column / 8 + piece, V_TYPE, gainOf(vExponent)), inBlock[1]);
}

float queryElement(ELEMENT, const in float unused) {
    return column < D ? amplified(loadOne(queryAddress(row), column, Q_TYPE), gainOf(qExponents[row])) : 0;
}

float scaled(ELEMENT, const in float product) {
    return product * scoreScale(Q_TYPE == F16 ? UNSCALED : qExponents[row]);
}
float adjusted(ELEMENT, const in float score) { return adjustScore(score, queryOf(row), tileKey + column); }
float higher(ELEMENT, const in float a, const in float b) { return max(a, b); }
float weight(ELEMENT, const in float score, const in float top) { return weightOf(score, top); }
float shrinkage(ELEMENT, const in float old, const in float top) { return exp(old - top); }
float maximum(const in float a, const in float b) { return max(a, b); }
float total(const in float a, const in float b) { return a + b; }
float either(const in float a, const in float b) { return a; }

float shareSoftmax(ELEMENT, const in float top, const in float sum) {
    if (column == 0) finished[row] = Softmax(top, sum);
    return top;
}

float storeElement(ELEMENT, const in float sum) {
    storeSum(RowEnd(rowTargets[row], rowFactors[row]), row, column, sum);
    return sum;
}

ZeroPadded halfRows(Head head, uint width) {
    ZeroPadded rows = createTensorLayoutNV(2, gl_CooperativeMatrixClampModeConstantNV);
    rows = setTensorLayoutDimensionNV(rows, tile.keyEnd - tileKey, width);
    return setTensorLayoutStrideNV(rows, head.rowBytes / 2 & ~7u, 1);  // the mask tells the driver the alignment
}

// Each row is one block, so a callback gets a key and a column.
tensorLayoutNV<2> decodedRows(uint width) {
    return setTensorLayoutDimensionNV(setTensorLayoutBlockSizeNV(createTensorLayoutNV(2), 1, 1024), TILE_KEYS, width);
}

MatrixB(PADDED_D, TILE_KEYS) loadKeys() {
    MatrixB(PADDED_D, TILE_KEYS) keys;
    tensorViewNV<2, false, 1, 0> transposed = createTensorViewNV(2, false, 1, 0);
    Halves source = Halves(tile.k.start + uint64_t(tileKey) * tile.k.rowBytes);
    if (K_TYPE == F16)
        coopMatLoadTensorNV(keys, source.at, 0, sliceTensorLayoutNV(halfRows(tile.k, D), 0, TILE_KEYS, 0, PADDED_D),
                            transposed);
    else
        coopMatLoadTensorNV(keys, source.at, 0, decodedRows(PADDED_D), transposed, decodeKey);
    return keys;
}

MatrixB(TILE_KEYS, V_PART) loadValues() {
    MatrixB(TILE_KEYS, V_PART) values;
    Halves source = Halves(tile.v.start + uint64_t(tileKey) * tile.v.rowBytes);
    if (V_TYPE == F16)
        coopMatLoadTensorNV(values, source.at, 0,
                            sliceTensorLayoutNV(halfRows(tile.v, DV), 0, TILE_KEYS, tile.column & ~7u, V_PART));
    else
        coopMatLoadTensorNV(values, source.at, 0, decodedRows(V_PART), decodeValue);
    return values;
}

void main() {
    if (!findTile()) return;
    loadIq4Table();
    for (uint row = gl_LocalInvocationIndex; row < TILE_ROWS; row += THREADS) qExponents[row] = queryExponent(row);
    barrier();
    Floats(PADDED_D) wideQueries = Floats(PADDED_D)(0);
    coopMatPerElementNV(wideQueries, wideQueries, queryElement);
    MatrixA(PADDED_D) queries = MatrixA(PADDED_D)(wideQueries);
    Floats(TILE_KEYS) tops = Floats(TILE_KEYS)(LOWEST), weightSums = Floats(TILE_KEYS)(0);
    Floats(V_PART) sums = Floats(V_PART)(0), wideShrinks;

    [[dont_unroll]] for (tileKey = tile.keyFirst; tileKey < tile.keyEnd; tileKey += TILE_KEYS) {
        float valueShrink = 1;
        if (KV_SCALED) {
            fetchTiles(tileKey);
            publishExponents();
            barrier();
            valueShrink = agreeOnExponents();
            barrier();
        }
        Floats(TILE_KEYS) scores = coopMatMulAdd(queries, loadKeys(), Floats(TILE_KEYS)(0)), newTops, shrinks;
        coopMatPerElementNV(scores, scores, scaled);
        if (needsAdjusting(tileKey, TILE_KEYS)) coopMatPerElementNV(scores, scores, adjusted);
        coopMatReduceNV(newTops, scores, gl_CooperativeMatrixReduceRowNV, maximum);
        coopMatPerElementNV(newTops, newTops, higher, tops);
        coopMatPerElementNV(shrinks, tops, shrinkage, newTops);
        coopMatPerElementNV(scores, scores, weight, newTops);
        tops = newTops;
        weightSums = weightSums * shrinks + scores;
        coopMatReduceNV(wideShrinks, shrinks, gl_CooperativeMatrixReduceRowNV, either);
        sums = coopMatMulAdd(MatrixA(TILE_KEYS)(scores), loadValues(), sums * (wideShrinks * valueShrink));
    }

    coopMatReduceNV(weightSums, weightSums, gl_CooperativeMatrixReduceRowNV, total);
    coopMatPerElementNV(tops, tops, shareSoftmax, weightSums);
    barrier();
    for (uint row = gl_LocalInvocationIndex; row < TILE_ROWS; row += THREADS) {
        RowEnd end = finishRow(row, 0, finished[row], true);
        rowTargets[row] = end.values;
        rowFactors[row] = end.factor;
    }
    barrier();
    coopMatPerElementNV(sums, sums, storeElement);
}
