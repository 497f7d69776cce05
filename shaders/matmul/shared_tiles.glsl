// Tiles of x and w in shared memory, as rows of float16 pieces. The next ones wait in registers while these are used.
// A kernel defines TILE_K, LEAST_PIECES and W_PLACE before it includes this file. x comes from narrow_rows.comp,
// or is an image's patches.

#ifndef W_WORDS
#define W_WORDS(words) (words)
#endif
layout(constant_id = 9) const uint BUFFERS = 1;  // two save a barrier
#ifdef QUANTIZED
layout(constant_id = 14) const bool BY_CHUNKS = false;  // fewer loads, if the tile has a chunk for most invocations
#define WeightLoad Chunk
#else
const bool BY_CHUNKS = false;
#define WeightLoad Piece
#endif

const uint ROW_PIECES = TILE_K / 8, PITCH = ROW_PIECES + 1;  // one spare piece keeps rows in different banks
const uint W_AT = TILE_M * PITCH, BUFFER_PIECES = (TILE_M + TILE_N) * PITCH;
const uint LOAD_PIECES = BY_CHUNKS ? 4 : 1, W_ROW_LOADS = ROW_PIECES / LOAD_PIECES;
const uint X_LOADS = (TILE_M * ROW_PIECES + THREADS - 1) / THREADS;
const uint W_LOADS = (TILE_N * W_ROW_LOADS + THREADS - 1) / THREADS;

shared uvec4 tiles[BUFFERS * BUFFER_PIECES > LEAST_PIECES ? BUFFERS * BUFFER_PIECES : LEAST_PIECES];

uvec4 nextX[X_LOADS];
WeightLoad nextW[W_LOADS];
float gains[W_LOADS];

// The row of a load, and its place in the row. Eight neighbouring invocations write to different banks.
uvec2 placeOf(uint load, uint rowLoads, bool byChunks) {
    uint index = gl_LocalInvocationIndex, row = index / rowLoads, first = load * (THREADS / rowLoads);
    if (byChunks) return uvec2(first + index / (8 * rowLoads) * 8 + index % 8, index / 8 % rowLoads);
    if (rowLoads == 4) row = (row & ~7u) | row % 8 / 2 | row % 2 * 4;
    return uvec2(first + row, index % rowLoads);
}

uvec2 xPlace(uint load) { return placeOf(load, ROW_PIECES, false); }
uvec2 wPlace(uint load) { return placeOf(load, W_ROW_LOADS, BY_CHUNKS); }
uint wRowInTile(uint load) {
    return TILE_N * W_ROW_LOADS % THREADS == 0 ? wPlace(load).x : min(wPlace(load).x, TILE_N - 1);
}

WeightLoad fetchWeights(Row row, uint at) {
#ifdef QUANTIZED
    if (BY_CHUNKS) return fetchShare(row, at / 4, at % 4);
    Piece piece = fetchPiece(row, at);
    return Chunk(uvec4(piece.low), uvec4(piece.high), piece.side, piece.block);
#else
    return fetchPiece(row, at);
#endif
}

uvec4 decodeWeights(WeightLoad bits, uint piece, float gain) {
#ifdef QUANTIZED
    if (BY_CHUNKS) return decodeShare(bits, piece, gain);
    return decodePiece(Piece(bits.low.x, bits.high.x, bits.side, bits.block), piece, gain);
#else
    return decodePiece(bits, piece, gain);
#endif
}

void fetchTiles(uint k) {
    UNROLL for (uint load = 0; load < W_LOADS; load++)
        nextW[load] = fetchWeights(tileWeightRow(wRowInTile(load)), k / (8 * LOAD_PIECES) + wPlace(load).y);
#ifdef PATCHES
    UNROLL for (uint load = 0; load < X_LOADS; load++) nextX[load] = fetchPatch(xPlace(load).x, k / 8 + xPlace(load).y).front;
#else
    Address x = rowAddress(p.x, tile.xRow, p.xStride, F16) + 2 * k;
    UNROLL for (uint load = 0; load < X_LOADS; load++)
        nextX[load] = Words4(x).at[min(xPlace(load).x, tile.rows - 1) * (p.xStride / 8) + xPlace(load).y];
#endif
}

void stageWeights(uint start, uint k, uint load) {
    uvec2 place = wPlace(load);
    if (TILE_N * W_ROW_LOADS % THREADS != 0 && place.x >= TILE_N) return;
    uint at = start + W_AT + W_PLACE(place.x) * PITCH + place.y * LOAD_PIECES;
    UNROLL for (uint i = 0; i < LOAD_PIECES; i++)
        tiles[at + i] = W_WORDS(decodeWeights(nextW[load], BY_CHUNKS ? i : (k / 8 + place.y) % 4, gains[load]));
}

void startTiles() {
    findPatches();
    fetchTiles(tile.kFirst);
    UNROLL for (uint load = 0; load < W_LOADS; load++) gains[load] = gainOf(weightExponent(wRowInTile(load)));
    loadTable();
    loadWeightShifts();
    loadActivationShifts();
}

// Puts the tiles from `k` on in shared memory, and returns where they start. Past the end, a fetch repeats the last.
uint readyTiles(uint k) {
    uint start = k / TILE_K % BUFFERS * BUFFER_PIECES;
    if (BUFFERS == 1) barrier();
    EACH_OF_8(load, W_LOADS, stageWeights(start, k, load))
    UNROLL for (uint load = 0; load < X_LOADS; load++)
        if (TILE_M * ROW_PIECES % THREADS == 0 || xPlace(load).x < TILE_M)
            tiles[start + xPlace(load).x * PITCH + xPlace(load).y] = NARROWED_X(xPlace(load).x, nextX[load]);
    fetchTiles(k + TILE_K < tile.kEnd ? k + TILE_K : k);
    barrier();
    return start;
}
