// How attention_backward.comp moves its operands: from memory to the tile, and between lanes and matrices.

Address rowOf(Address array, uvec4 strides, uint head, uint row, uint type) {
    Address plane = rowAddress(rowAddress(array, batch, strides.x, type), head, strides.y, type);
    return rowAddress(plane, row, strides.z, type);
}

Address softmaxOf(uint head, uint query) {
    return p.softmaxes + 16 * (uint64_t(batch * p.heads + head) * p.queries + query);
}

// Of a row of q or k or, with `isValue`, of dy or v. Past either end there are zeros.
uvec4 fetchPiece(bool ofKeys, bool isValue, uint head, uint row, uint piece) {
    if (row >= (ofKeys ? p.keys : p.queries) || piece >= (isValue ? DV : D) / 8) return uvec4(0);
    Table table = Table(p.table);
    Address array = ofKeys ? (isValue ? p.v : p.k) : (isValue ? p.dy : p.q);
    uvec4 strides = ofKeys ? (isValue ? table.vStrides : table.kStrides) : (isValue ? table.dyStrides : table.qStrides);
    return Words4(rowOf(array, strides, head, row, TYPE)).at[piece];
}

uvec4 fetchSoftmax(uint head, uint query) {
    return query < p.queries ? Words4(softmaxOf(head, query)).at[0] : uvec4(0);
}

// Where one of an invocation's pieces of a tile comes from. The strides count 16-bit elements.
struct Source { Address first; uint headStride, rowStride; };  // `first` is 0 where the tile has zeros
Source sources[LOADS];

Source sourceOf(uint at) {
    uint line = at / PITCH, piece = at % PITCH;
    bool isValue = piece >= VALUES_AT;
    Table table = Table(p.table);
    uvec4 strides = OWNS_KEYS ? (isValue ? table.dyStrides : table.qStrides) : (isValue ? table.vStrides : table.kStrides);
    Address array = OWNS_KEYS ? (isValue ? p.dy : p.q) : (isValue ? p.v : p.k);
    if (piece == LINE_PIECES) return Source(OWNS_KEYS && line < BLOCK ? softmaxOf(0, line) : 0, 8 * p.queries, 8);
    piece -= isValue ? VALUES_AT : 0;
    bool exists = line < BLOCK && piece < (isValue ? DV : D) / 8;
    return Source(exists ? rowOf(array, strides, 0, line, TYPE) + 16 * piece : 0, strides.y, strides.z);
}

// Once, so that no step of the loop waits for the table.
void findSources() { EACH_OF_8(load, LOADS, sources[load] = sourceOf(gl_LocalInvocationIndex + load * THREADS)) }

uvec4 fetchForTile(uint head, uint first, uint load) {
    uint at = gl_LocalInvocationIndex + load * THREADS;
    Source source = KEEPS_SOURCES ? sources[load] : sourceOf(at);
    Address plane = rowAddress(source.first, OWNS_KEYS ? head : head / p.group, source.headStride, TYPE);
    bool exists = source.first != 0 && first + at / PITCH < otherCount;
    return exists ? Words4(rowAddress(plane, first, source.rowStride, TYPE)).at[0] : uvec4(0);
}

void fetchTile(uint head, uint first) { EACH_OF_8(load, LOADS, nextTile[load] = fetchForTile(head, first, load)) }

// Turns infinities and NaN into large numbers, by clearing the last bit of an exponent that is all ones.
uvec4 madeFinite(uvec4 words) {
    const uint DIGITS = TYPE == F16 ? 10 : 7, LAST_BITS = 0x00010001u << DIGITS, SIGNS = 0x80008000u;
    return words ^ (((words & (SIGNS - LAST_BITS)) + LAST_BITS) & SIGNS) >> (15 - DIGITS);
}

// dq multiplies hidden keys by 0, so they must be finite. A query that sees such a key has a softmax of NaN already.
void stagePiece(uint load, uvec4 piece) {
    uint at = gl_LocalInvocationIndex + load * THREADS;
    if (at < BLOCK * PITCH) tile[at] = RESULT == QUERIES ? madeFinite(piece) : piece;
}

void stageTile() { UNROLL for (uint load = 0; load < LOADS; load++) stagePiece(load, nextTile[load]); }

// Both at once, four loads at a time.
void copyTile(uint head, uint first) {
    [[dont_unroll]] for (uint load = 0; load < LOADS; load += 4) {
        uvec4 pieces[4];
        UNROLL for (uint i = 0; i < 4; i++) pieces[i] = fetchForTile(head, first, load + i);
        UNROLL for (uint i = 0; i < 4; i++) stagePiece(load + i, pieces[i]);
    }
}

// A row of the block, and which of its two pieces. Spare lanes repeat the work of others.
uvec2 placeInBlock(uint turn) {
    uint index = (turn * LANES + gl_SubgroupInvocationID) % BLOCK_PIECES;
    return uvec2(index / 2, index % 2);
}

bool isOwnTurn(uint turn) { return turn * LANES + gl_SubgroupInvocationID < BLOCK_PIECES; }

uint blockRow(uint row) { return (gl_SubgroupID * SHAPE_M + row) * SUMS_PITCH; }

void sharePiece(uint turn, uvec4 piece) {
    uvec2 place = placeInBlock(turn);
    if (isOwnTurn(turn)) blocks[blockRow(place.x) + place.y] = piece;
}

MatrixX sharedMatrix(uint depth) {
    MatrixX matrix;
    coopMatLoad(matrix, blocks, blockRow(0) + depth * SHAPE_K / 8, SUMS_PITCH, BY_ROWS);
    return matrix;
}

void shareSums(MatrixSums sums, uint j) {
    coopMatStore(sums, blocks, blockRow(0) + j * SHAPE_N / 4, SUMS_PITCH, BY_ROWS);
}

Eight sumsAt(uvec2 place, uint block) {
    uint at = blockRow(place.x) + block * BLOCK / 4 + 2 * place.y;
    return Eight(uintBitsToFloat(blocks[at]), uintBitsToFloat(blocks[at + 1]));
}

uvec4 narrowed(Eight values) {
    if (TYPE == F16) return packEight(values);
    return uvec4(narrowTwo(values[0].xy, TYPE), narrowTwo(values[0].zw, TYPE),
                 narrowTwo(values[1].xy, TYPE), narrowTwo(values[1].zw, TYPE));
}

MatrixX ownMatrix(uint piece) {
    MatrixX matrix;
    coopMatLoad(matrix, ownLines, gl_SubgroupID * SHAPE_M * PITCH + piece, PITCH, BY_ROWS);
    return matrix;
}

// The own rows times the tile's lines, from their piece `first` on, as the sums of `block`.
#define SHARE_PRODUCTS(own, count, first, block) \
    UNROLL for (uint j = 0; j < BLOCK_SUMS; j++) { \
        MatrixSums sums = MatrixSums(0); \
        UNROLL for (uint i = 0; i < count * BLOCK_DEPTHS; i++) { \
            MatrixW others; \
            coopMatLoad(others, tile, first + j * SHAPE_N * PITCH + i * SHAPE_K / 8, PITCH, BY_COLUMNS); \
            MatrixX mine = own[i]; \
            if (SPARES_REGISTERS) mine = ownMatrix(first + i * SHAPE_K / 8); \
            sums = coopMatMulAdd(mine, others, sums); \
        } \
        shareSums(sums, block * BLOCK_SUMS + j); \
    }

void shareOwnRows(bool isValue, uint first) {
    subgroupBarrier();
    [[dont_unroll]] for (uint at = gl_SubgroupInvocationID; at < SHAPE_M * 8; at += LANES)
        blocks[blockRow(at / 8) + at % 8] = fetchPiece(OWNS_KEYS, isValue, ownHead, firstOwn + at / 8, first + at % 8);
    subgroupBarrier();
}

// A row of `blocks` has room for four blocks of elements.
#define LOAD_OWN(own, count, isValue) \
    EACH_OF_4(part, (count + 3) / 4, shareOwnRows(isValue, 8 * part); \
              UNROLL for (uint i = 4 * part * BLOCK_DEPTHS; i < min(4 * part + 4, count) * BLOCK_DEPTHS; i++) \
                  own[i] = sharedMatrix(i % (4 * BLOCK_DEPTHS)))

// Needs a barrier after it.
void stageOwnLines() {
    [[dont_unroll]] for (uint at = gl_SubgroupInvocationID; at < SHAPE_M * LINE_PIECES; at += LANES) {
        uint row = at / LINE_PIECES, piece = at % LINE_PIECES;
        bool isValue = piece >= VALUES_AT;
        ownLines[(gl_SubgroupID * SHAPE_M + row) * PITCH + piece] =
            fetchPiece(OWNS_KEYS, isValue, ownHead, firstOwn + row, isValue ? piece - VALUES_AT : piece);
    }
}

void loadOwnRows() {
    if (SPARES_REGISTERS) {
        stageOwnLines();
    } else {
        LOAD_OWN(ownForScores, D_BLOCKS, false)
    }
    if (NEEDS_VALUES && !SPARES_REGISTERS) {
        LOAD_OWN(ownForValues, DV_BLOCKS, true)
    }
    UNROLL for (uint turn = 0; turn < TURNS; turn++) {
        uint query = firstOwn + placeInBlock(turn).x;
        ownSoftmaxes[turn] = !OWNS_KEYS && RESULT != SOFTMAXES ? uintBitsToFloat(fetchSoftmax(ownHead, query)) : vec4(LOWEST, 0, 0, 0);
    }
}
