// The part of attention_step.comp that norms and turns the new queries and key, and appends the key and the value.
// A team takes each row. They all end in `fresh`: the queries scaled, and the others rounded as the cache holds them.

layout(constant_id = 30) const uint Q_TYPE = F16;
layout(constant_id = 31) const uint K_TYPE = F16;
layout(constant_id = 32) const uint V_TYPE = F16;
// Along batch and head, in elements. They are constants because the push constants are full.
layout(constant_id = 33) const uint Q_BATCH_STRIDE = 0;
layout(constant_id = 34) const uint Q_HEAD_STRIDE = 0;
layout(constant_id = 35) const uint K_BATCH_STRIDE = 0;
layout(constant_id = 36) const uint K_HEAD_STRIDE = 0;
layout(constant_id = 37) const uint V_BATCH_STRIDE = 0;
layout(constant_id = 38) const uint V_HEAD_STRIDE = 0;
layout(constant_id = 39) const uint TABLE_BATCH_STRIDE = 0;
layout(constant_id = 40) const bool BY_POSITION = false;  // they turn as lib/rotation.glsl has it
layout(constant_id = 41) const uint EPS_BITS = 0;

#define PAIRS (D / 2)
#include "lib/rotation.glsl"
#include "lib/given_rotation.glsl"

const uint NEW_VALUE = HEADS + 1, NEW_KEY = NEW_VALUE - 1;  // rows, after the queries

shared uvec4 freshHalves[2 * PIECES];
shared vec4 freshQueries[HEADS * D / 4];

Address headOf(Address array, uint batchStride, uint head, uint headStride, uint type) {
    return rowAddress(rowAddress(array, batch, batchStride, type), head, headStride, type);
}

Eight turnedByPosition(Eight own, Address head, uint type, uint piece, uint position) {
    if (!HALVES) return turnedNeighbours(own, piece, int(position));
    uint inHalf = piece % max(PIECES / 2, 1);
    Eight first = loadEight(head, inHalf, type), second = loadEight(head, inHalf + PIECES / 2, type);
    turnHalves(first, second, inHalf, int(position));
    return piece == inHalf ? first : second;
}

void takePiece(uint row, uint piece, Eight eight, uint filled) {
    if (row < HEADS) {
        UNROLL for (uint i = 0; i < 2; i++) freshQueries[(row * PIECES + piece) * 2 + i] = eight[i] * p.scale;
        return;
    }
    uvec4 halves = uvec4(narrowTwo(eight[0].xy, F16), narrowTwo(eight[0].zw, F16),
                         narrowTwo(eight[1].xy, F16), narrowTwo(eight[1].zw, F16));
    freshHalves[(row - NEW_KEY) * PIECES + piece] = halves;
    if (split == 0 && firstHead % GROUP == 0 && hasRoom(filled, 1))
        Words4Out(rowAddress(row == NEW_KEY ? p.kCache : p.vCache, cacheRow + slotOf(filled), D, F16)).at[piece] = halves;
}

void takeHead(uint row, Address head, uint type, Address weights, uint filled) {
    HeadPiece found[LANE_PIECES];
    Address cosines = rowAddress(p.table, batch, TABLE_BATCH_STRIDE, TABLE_TYPE);
    UNROLL for (uint i = 0; i < LANE_PIECES; i++)
        found[i] = loadHeadPiece(head, type, weights, cosines, p.factors + (cosines - p.table), pieceOf(i));
    Norm norm = Norm(1, 1, 1);
    if (NORM_TYPE != ABSENT) {
        vec3 squares = vec3(0);
        UNROLL for (uint i = 0; i < LANE_PIECES; i++) squares += hasPiece(i) ? squareSums(found[i].own) : vec3(0);
        UNROLL for (uint bit = 1; bit < KEY_LANES; bit *= 2) squares += subgroupShuffleXor(squares, bit);
        norm = normOf(squares / float(D), uintBitsToFloat(EPS_BITS));
    }
    UNROLL for (uint i = 0; i < LANE_PIECES; i++) {
        Eight eight = normedAndTurned(found[i], pieceOf(i), norm);
        if (BY_POSITION) eight = turnedByPosition(eight, head, type, pieceOf(i), filled);
        if (hasPiece(i)) takePiece(row, pieceOf(i), eight, filled);
    }
}

// Needs a barrier after it. Each kind of row goes to other subgroups, so that no branch waits for another's loads.
void takeNewRows(uint filled) {
    const uint KEY_TEAM = TEAMS / 2, VALUE_TEAM = TEAMS - 1;
    uint kvHead = firstHead / GROUP;
    if (team < KEY_TEAM) {
        [[dont_unroll]] for (uint row = team; row < HEADS; row += KEY_TEAM)
            takeHead(row, headOf(p.q, Q_BATCH_STRIDE, firstHead + row, Q_HEAD_STRIDE, Q_TYPE), Q_TYPE, p.forQueries, filled);
    } else if (team == KEY_TEAM) {
        takeHead(NEW_KEY, headOf(p.k, K_BATCH_STRIDE, kvHead, K_HEAD_STRIDE, K_TYPE), K_TYPE, p.kNorm, filled);
    }
    if (IS_LATENT || team != VALUE_TEAM) return;
    Address value = headOf(p.v, V_BATCH_STRIDE, kvHead, V_HEAD_STRIDE, V_TYPE);
    UNROLL for (uint i = 0; i < LANE_PIECES; i++)
        if (hasPiece(i)) takePiece(NEW_VALUE, pieceOf(i), loadEight(value, pieceOf(i), V_TYPE), filled);
}
