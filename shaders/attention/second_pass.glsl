// A tile's keys are shared by all its rows, so one that a row does not see can still spoil it: a weight of 0 times an
// infinite value is NaN, and a huge key or value takes the digits of those that are scaled with it (ranges.glsl).
// Nothing guards the main loop against that. Each row is judged at its end instead, and one that may be spoiled is
// computed again, in float32 and from only the keys that it sees. That is slow, and ordinary operands never need it.

// A value may be out by 2^-18 of the scaled unit, in which its tile's peak is 2^14, and so may a key.
const float LEAST_MEAN = 1.0 / 32, MOST_SCORE_SCALE = 1.0 / 1024;

// Whether each row of each slice is left to the second pass.
#ifdef SECOND_DISPATCH
layout(constant_id = 39) const bool IS_SECOND_PASS = false;
#define deferred WordsOut(rowAddress(p.deferrals, groupIndex(), SLICES * TILE_ROWS, I32)).at
#else
shared uint deferred[SLICES * TILE_ROWS];
#endif

bool isTooCoarse(uint qExponent) {
    return unscale(abs(tile.scale), shiftOf(qExponent) + shiftOf(highestKExponent)) > MOST_SCORE_SCALE;
}

bool mayBeSpoiled(uint row, Softmax softmax, float size, uint qExponent) {
    // A float16 query is not scaled, so its own exponent is not known yet.
    [[dont_flatten]] if (K_SCALED && isTooCoarse(qExponent) && isTooCoarse(peakExponentOfQuery(row))) return true;
    // A score of NaN is one that the row does see, unless a mask added minus infinity to it.
    if (isNaN(softmax.sum)) return MASK_TYPE != ABSENT && MASK_TYPE != U8;
    return exponentOf(size) == 255 || (V_SCALED && vExponent != 0 && size < softmax.sum * (LEAST_MEAN * V_PART));
}

// As `finishRow`, unless the row is left to the second pass. `size` is the sum of the sizes of all its weighted sums.
RowEnd finishOrDefer(uint row, uint slice, Softmax softmax, float size, uint qExponent, bool writer) {
    bool defers = row < tile.rows && mayBeSpoiled(row, softmax, size, qExponent);
    if (writer) deferred[slice * TILE_ROWS + row] = uint(defers);
    RowEnd end = finishRow(row, slice, softmax, writer && !defers);
    return RowEnd(defers ? NOWHERE : end.values, end.factor);
}

// An invocation takes a run of a row's pieces: about as many sums as it held in the main loop.
const uint HELD_PIECES = (SLICES * TILE_ROWS * V_PART / 8 + THREADS - 1) / THREADS;
const uint RUN_PIECES = HELD_PIECES < 8 ? HELD_PIECES : 8, ROW_RUNS = (V_PART / 8 + RUN_PIECES - 1) / RUN_PIECES;

Eight runSums[RUN_PIECES];

uint exponentOfKey(uint key) {
    float peak = 0;
    ROLLED for (uint piece = 0; WIDE_K && piece < D / 8; piece++)
        peak = max(peak, peakOf(widenEight(fetchKey(key, piece), K_TYPE)));
    return WIDE_K ? exponentOf(peak) : UNSCALED;
}

uint exponentOfValue(uint key) {
    float peak = 0;
    ROLLED for (uint piece = 0; WIDE_V && piece < V_PART / 8; piece++)
        peak = max(peak, peakOf(widenEight(fetchValue(key, piece), V_TYPE)));
    return WIDE_V ? exponentOf(peak) : UNSCALED;
}

float scoreOfKey(Address query, uint qExponent, uint key) {
    kExponent = exponentOfKey(key);
    vec4 products = vec4(0);
    [[dont_unroll]] for (uint piece = 0; piece < D / 8; piece++) {
        Eight q = amplified(loadEight(query, piece, Q_TYPE), gainOf(qExponent));
        Eight k = widenKv(fetchKey(key, piece), piece, K_TYPE, gainOf(kExponent));
        products = fma(q[1], k[1], fma(q[0], k[0], products));
    }
    return dot(products, vec4(1)) * scoreScale(qExponent);
}

void addValuePiece(uint i, uint key, uint piece, float shrink, float weight) {
    Eight values = widenKv(fetchValue(key, piece), tile.column / 8 + piece, V_TYPE, gainOf(vExponent));
    runSums[i] = runSums[i] * shrink + values * weight;
}

void storeValuePiece(RowEnd end, uint piece, Eight sums) {
    UNROLL for (uint e = 0; e < 8; e += 2) storeSums(end, 8 * piece + e, e % 4 == 0 ? sums[e / 4].xy : sums[e / 4].zw);
}

void redoRun(uint row, uint slice, uint firstPiece) {
    findTile(groupIndex() + HIDDEN_ZERO);  // anew, so that nothing waits in registers through the main loop
    Query query = queryOf(row);
    Address q = queryAddress(row);
    uint qExponent = queryExponent(row);
    Softmax softmax = NO_KEYS;
    vExponent = NO_VALUES;
    EACH_OF_8(i, RUN_PIECES, runSums[i] = Eight(0))
    [[dont_unroll]] for (uint key = tile.keyFirst; key < tile.keyEnd; key++) {
        bool isInSlice = (key - tile.keyFirst) % TILE_KEYS / (TILE_KEYS / SLICES) == slice;
        if (!isInSlice || isMinusInfinity(adjustScore(0, query, key))) continue;
        float score = adjustScore(scoreOfKey(q, qExponent, key), query, key);
        float shrink = raiseTop(softmax, score, scoreUnit()) * adoptExponents(uvec2(kExponent, exponentOfValue(key)));
        float weight = weightOf(score, softmax.top, scoreUnit());
        softmax.sum += weight;
        EACH_OF_8(i, RUN_PIECES, addValuePiece(i, key, firstPiece + i, shrink, weight))
    }
    RowEnd end = finishRow(row, slice, softmax, firstPiece == 0);
    EACH_OF_8(i, RUN_PIECES, storeValuePiece(end, firstPiece + i, runSums[i]))
}

// The whole workgroup must call it, once every row has been through `finishOrDefer`.
void redoDeferredRows() {
    barrier();
    [[dont_unroll]] for (uint run = gl_LocalInvocationIndex; run < SLICES * TILE_ROWS * ROW_RUNS; run += THREADS) {
        uint part = run / ROW_RUNS;
        if (deferred[part] != 0) redoRun(part % TILE_ROWS, part / TILE_ROWS, run % ROW_RUNS * RUN_PIECES);
    }
}
