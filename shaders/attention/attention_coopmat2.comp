#version 460
// FlashAttention-2 on workgroup-scope matrices: the softmax is row reductions and per-element functions. A value that
// belongs to a row is kept in all of its columns, which the driver sees through. Keys and values come by way of
// half_tiles.glsl: tensor loads cannot start on the next tile while this one is used, and took over 1.5 times as long.
#extension GL_NV_cooperative_matrix2 : require
#include "lib/common.glsl"
#include "lib/elements.glsl"
#include "lib/exponents.glsl"

layout(constant_id = 1) const uint TILE_ROWS = 64;
layout(constant_id = 2) const uint TILE_KEYS = 64;

const uint SLICES = 1;

#define SHARED_TILES
#define SECOND_DISPATCH  // in one pipeline with the second pass, the main loop takes 1.4 times as long
#include "attention/tile.glsl"
#include "attention/half_tiles.glsl"

const uint PADDED_D = K_PIECES * 8, Q_PITCH = K_PIECES + 1, Q_LOADS = (TILE_ROWS * K_PIECES + THREADS - 1) / THREADS;
const uint SUM_COLUMNS = 32;  // the fewest that every size of workgroup takes

#define Floats(columns) coopmat<float, gl_ScopeWorkgroup, TILE_ROWS, columns, gl_MatrixUseAccumulator>
#define Halves(columns) coopmat<float16_t, gl_ScopeWorkgroup, TILE_ROWS, columns, gl_MatrixUseAccumulator>
#define MatrixA(columns) coopmat<float16_t, gl_ScopeWorkgroup, TILE_ROWS, columns, gl_MatrixUseA>
#define MatrixB(rows, columns) coopmat<float16_t, gl_ScopeWorkgroup, rows, columns, gl_MatrixUseB>
#define ELEMENT const in uint row, const in uint column

shared uint qExponents[TILE_ROWS];
shared Softmax finished[TILE_ROWS];
shared float rowFactors[TILE_ROWS];  // before that, the sizes of the rows' sums
shared Address rowAddresses[TILE_ROWS];  // of the queries, and then of the results

uint tileKey;

float queryGain(uint row) { return gainOf(Q_TYPE == F16 ? UNSCALED : qExponents[row]); }

float queryElement(ELEMENT, const in float unused) {
    return column < D ? amplified(loadOne(rowAddresses[row], column, Q_TYPE), queryGain(row)) : 0;
}

float highElement(ELEMENT, const in float exact) { return widenHalves(packHalf2x16(vec2(exact))).x; }

float lowElement(ELEMENT, const in float exact) {
    return widenHalves(lowPart(vec2(exact), packHalf2x16(vec2(exact)))).x;
}

// By wide loads, through the keys' tile, unless that is too small.
MatrixA(PADDED_D) loadQueries(bool isLow) {
    if (TILE_ROWS * Q_PITCH > kvTile.length()) {
        Floats(PADDED_D) wide = Floats(PADDED_D)(0);
        coopMatPerElementNV(wide, wide, queryElement);
        if (isLow) coopMatPerElementNV(wide, wide, lowElement);
        else if (Q_SPLIT) coopMatPerElementNV(wide, wide, highElement);
        return MatrixA(PADDED_D)(wide);
    }
    if (isLow) barrier();  // the high parts have been read
    DensePiece pieces[Q_LOADS];
    UNROLL for (uint load = 0; load < Q_LOADS; load++) {
        uvec2 place = placeOf(gl_LocalInvocationIndex, load, K_PIECES, false);
        pieces[load] = place.y < D / 8 ? fetchDense(queryAddress(place.x), place.y, Q_TYPE) : ZERO_PIECE;
    }
    UNROLL for (uint load = 0; load < Q_LOADS; load++) {
        uvec2 place = placeOf(gl_LocalInvocationIndex, load, K_PIECES, false);
        if (place.x < TILE_ROWS) kvTile[place.x * Q_PITCH + place.y] = narrowQuery(pieces[load], queryGain(place.x), isLow);
    }
    barrier();
    MatrixA(PADDED_D) queries;
    coopMatLoad(queries, kvTile, 0, Q_PITCH, gl_CooperativeMatrixLayoutRowMajor);
    return queries;
}

float scaled(ELEMENT, const in float product) {
    return product * scoreScale(Q_TYPE == F16 ? UNSCALED : qExponents[row]);
}
float adjusted(ELEMENT, const in float score) { return adjustScore(score, queryOf(row), tileKey + column); }
float higher(ELEMENT, const in float a, const in float b) { return max(a, b); }
float weight(ELEMENT, const in float score, const in float top) { return weightOf(score, top, scoreUnit()); }
float shrinkage(ELEMENT, const in float gap) { return exp(gap * scoreUnit()); }
float maximum(const in float a, const in float b) { return max(a, b); }
float totalSize(const in float a, const in float b) { return abs(a) + abs(b); }
float either(const in float a, const in float b) { return a; }

float shareSoftmax(ELEMENT, const in float top, const in float sum, const in float size) {
    if (column == 0) finished[row] = Softmax(top, sum);
    if (column == 0) rowFactors[row] = size;
    return top;
}

float storeElement(ELEMENT, const in float sum) {
    storeSum(RowEnd(rowAddresses[row], rowFactors[row]), column, sum);
    return sum;
}

float finalElement(ELEMENT, const in float sum) { return finalValue(sum, rowFactors[row]); }

// A workgroup has its unit to itself, so nothing hides these stores. Float16 results go by wide ones, through the tile.
void storeRows(Floats(V_PART) sums) {
    const uint PITCH = V_PIECES + 1;
    if (Q_TYPE != F16 || PARTIAL || TILE_ROWS * PITCH > kvTile.length()) {
        coopMatPerElementNV(sums, sums, storeElement);
        return;
    }
    coopMatPerElementNV(sums, sums, finalElement);
    coopMatStore(Halves(V_PART)(sums), kvTile, 0, PITCH, gl_CooperativeMatrixLayoutRowMajor);
    barrier();
    for (uint i = gl_LocalInvocationIndex; i < TILE_ROWS * V_PIECES; i += THREADS) {
        uint row = i / V_PIECES, piece = i % V_PIECES, at = tile.column / 8 + piece;
        if (rowAddresses[row] != NOWHERE && at < DV / 8) Words4Out(rowAddresses[row]).at[at] = kvTile[row * PITCH + piece];
    }
}

void main() {
    if (!findTile(groupIndex())) return;
    if (!IS_SECOND_PASS) fetchFirstTiles();
    loadIq4Table();
    if (IS_SECOND_PASS) {
        redoDeferredRows();
        return;
    }
    for (uint row = gl_LocalInvocationIndex; row < TILE_ROWS; row += THREADS) {
        qExponents[row] = queryExponent(row);
        rowAddresses[row] = queryAddress(row);
    }
    barrier();
    MatrixA(PADDED_D) queries = loadQueries(false), lowQueries = queries;
    if (Q_SPLIT) lowQueries = loadQueries(true);
    Floats(TILE_KEYS) tops = Floats(TILE_KEYS)(LOWEST);
    Floats(SUM_COLUMNS) weightSums = Floats(SUM_COLUMNS)(0), narrowShrinks;
    Floats(V_PART) sums = Floats(V_PART)(0), wideShrinks;

    [[dont_unroll]] for (tileKey = tile.keyFirst; tileKey < tile.keyEnd; tileKey += TILE_KEYS) {
        float valueShrink = readyKeys(tileKey);
        MatrixB(PADDED_D, TILE_KEYS) keys;
        coopMatLoad(keys, kvTile, 0, K_PITCH, gl_CooperativeMatrixLayoutColumnMajor);
        Floats(TILE_KEYS) scores = coopMatMulAdd(queries, keys, Floats(TILE_KEYS)(0)), newTops, shrinks;
        if (Q_SPLIT) scores = coopMatMulAdd(lowQueries, keys, scores);
        if (K_SPLIT) {
            coopMatLoad(keys, kvTile, K_PIECES, K_PITCH, gl_CooperativeMatrixLayoutColumnMajor);
            scores = coopMatMulAdd(queries, keys, scores);
        }
        readyValues(tileKey);
        if (Q_TYPE == F16) scores = scores * scoreScale(UNSCALED);
        else coopMatPerElementNV(scores, scores, scaled);
        if (needsAdjusting(tileKey, TILE_KEYS)) coopMatPerElementNV(scores, scores, adjusted);
        coopMatReduceNV(newTops, scores, gl_CooperativeMatrixReduceRowNV, maximum);
        coopMatPerElementNV(newTops, newTops, higher, tops);
        coopMatPerElementNV(shrinks, tops - newTops, shrinkage);
        coopMatPerElementNV(scores, scores, weight, newTops);
        tops = newTops;
        // A product with ones adds up the weights sooner than a reduction does.
        MatrixA(TILE_KEYS) weights = MatrixA(TILE_KEYS)(scores);
        coopMatReduceNV(narrowShrinks, shrinks, gl_CooperativeMatrixReduceRowNV, either);
        weightSums = coopMatMulAdd(weights, MatrixB(TILE_KEYS, SUM_COLUMNS)(1), weightSums * narrowShrinks);
        coopMatReduceNV(wideShrinks, shrinks, gl_CooperativeMatrixReduceRowNV, either);
        MatrixB(TILE_KEYS, V_PART) values;
        coopMatLoad(values, kvTile, VALUES_AT, V_PITCH, gl_CooperativeMatrixLayoutRowMajor);
        sums = coopMatMulAdd(weights, values, sums * (wideShrinks * valueShrink));
    }

    Floats(TILE_KEYS) totals, sizes;
    coopMatReduceNV(totals, weightSums, gl_CooperativeMatrixReduceRowNV, either);
    coopMatReduceNV(sizes, sums, gl_CooperativeMatrixReduceRowNV, totalSize);
    coopMatPerElementNV(tops, tops, shareSoftmax, totals, sizes);
    barrier();
    for (uint row = gl_LocalInvocationIndex; row < TILE_ROWS; row += THREADS) {
        RowEnd end = finishOrDefer(row, 0, finished[row], rowFactors[row], qExponents[row], true);
        rowAddresses[row] = end.values;
        rowFactors[row] = end.factor;
    }
    barrier();
    storeRows(sums);
}
