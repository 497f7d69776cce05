// The part of attention_step.comp that norms and turns the new query and keys, and appends a key and a value.
// A team takes each row. They all end in `fresh`: the query scaled, and the others rounded as the cache holds them.
// A workgroup cannot wait for others to append, so it prepares the earlier new tokens' rows again for itself.

layout(constant_id = 30) const uint Q_TYPE = F16;
layout(constant_id = 31) const uint K_TYPE = F16;
layout(constant_id = 32) const uint V_TYPE = F16;
// Along batch, head and token, in elements. They are constants because the push constants are full.
layout(constant_id = 33) const uint Q_BATCH_STRIDE = 0;
layout(constant_id = 34) const uint Q_HEAD_STRIDE = 0;
layout(constant_id = 35) const uint K_BATCH_STRIDE = 0;
layout(constant_id = 36) const uint K_HEAD_STRIDE = 0;
layout(constant_id = 37) const uint V_BATCH_STRIDE = 0;
layout(constant_id = 38) const uint V_HEAD_STRIDE = 0;
layout(constant_id = 39) const uint TABLE_BATCH_STRIDE = 0;
layout(constant_id = 40) const bool BY_POSITION = false;  // they turn as lib/rotation.glsl has it
layout(constant_id = 41) const uint EPS_BITS = 0;
layout(constant_id = 42) const uint Q_TOKEN_STRIDE = 0;
layout(constant_id = 43) const uint K_TOKEN_STRIDE = 0;
layout(constant_id = 44) const uint V_TOKEN_STRIDE = 0;
layout(constant_id = 45) const uint TABLE_TOKEN_STRIDE = 0;

#define PAIRS (D / 2)
#include "lib/rotation.glsl"
#include "lib/given_rotation.glsl"

const uint QUERY = 0, NEW_KEY = 1, NEW_VALUE = 2;  // the kinds of row

shared uvec4 freshHalves[TOKENS * 2 * PIECES];
shared vec4 freshQuery[D / 4];

Address headOf(Address array, uint batchStride, uint index, uint headStride, uint type) {
    return rowAddress(rowAddress(array, batch, batchStride, type), index, headStride, type);
}

Eight turnedByPosition(Eight own, Address given, uint type, uint piece, uint position) {
    if (!HALVES) return turnedNeighbours(own, piece, int(position));
    uint inHalf = piece % max(PIECES / 2, 1);
    Eight first = loadEight(given, inHalf, type), second = loadEight(given, inHalf + PIECES / 2, type);
    turnHalves(first, second, inHalf, int(position));
    return piece == inHalf ? first : second;
}

void takePiece(uint row, uint ofToken, uint piece, Eight eight, uint filled) {
    if (row == QUERY) {
        UNROLL for (uint i = 0; i < 2; i++) freshQuery[2 * piece + i] = eight[i] * p.scale;
        return;
    }
    uvec4 halves = uvec4(narrowTwo(eight[0].xy, F16), narrowTwo(eight[0].zw, F16),
                         narrowTwo(eight[1].xy, F16), narrowTwo(eight[1].zw, F16));
    freshHalves[(2 * ofToken + row - NEW_KEY) * PIECES + piece] = halves;
    if (split == 0 && head % GROUP == 0 && ofToken == token && hasRoom(filled, TOKENS))
        Words4Out(rowAddress(row == NEW_KEY ? p.kCache : p.vCache, cacheRowOf(filled + token), D, F16)).at[piece] = halves;
}

void takeHead(uint row, uint ofToken, Address given, uint type, Address weights, uint filled) {
    HeadPiece found[LANE_PIECES];
    Address cosines = headOf(p.table, TABLE_BATCH_STRIDE, ofToken, TABLE_TOKEN_STRIDE, TABLE_TYPE);
    UNROLL for (uint i = 0; i < LANE_PIECES; i++)
        found[i] = loadHeadPiece(given, type, weights, cosines, p.factors + (cosines - p.table), pieceOf(i));
    Norm norm = Norm(1, 1, 1);
    if (NORM_TYPE != ABSENT) {
        vec3 squares = vec3(0);
        UNROLL for (uint i = 0; i < LANE_PIECES; i++) squares += hasPiece(i) ? squareSums(found[i].own) : vec3(0);
        UNROLL for (uint bit = 1; bit < KEY_LANES; bit *= 2) squares += subgroupShuffleXor(squares, bit);
        norm = normOf(squares / float(D), uintBitsToFloat(EPS_BITS));
    }
    UNROLL for (uint i = 0; i < LANE_PIECES; i++) {
        Eight eight = normedAndTurned(found[i], pieceOf(i), norm);
        if (BY_POSITION) eight = turnedByPosition(eight, given, type, pieceOf(i), filled + ofToken);
        if (hasPiece(i)) takePiece(row, ofToken, pieceOf(i), eight, filled);
    }
}

// Needs a barrier after it. Each kind of row goes to other subgroups, so that no branch waits for another's loads.
void takeNewRows(uint filled) {
    const uint KEY_TEAM = TEAMS / 2, KEY_TEAMS = (TEAMS + 3) / 4;  // the first and their number; values get the last so many
    uint kvHead = head / GROUP;
    if (team == 0) {
        Address q = headOf(p.q, Q_BATCH_STRIDE, head, Q_HEAD_STRIDE, Q_TYPE);
        takeHead(QUERY, token, rowAddress(q, token, Q_TOKEN_STRIDE, Q_TYPE), Q_TYPE, p.forQueries, filled);
    } else if (team >= KEY_TEAM && team < KEY_TEAM + KEY_TEAMS) {
        Address k = headOf(p.k, K_BATCH_STRIDE, kvHead, K_HEAD_STRIDE, K_TYPE);
        [[dont_unroll]] for (uint each = team - KEY_TEAM; each <= token; each += KEY_TEAMS)
            takeHead(NEW_KEY, each, rowAddress(k, each, K_TOKEN_STRIDE, K_TYPE), K_TYPE, p.kNorm, filled);
    }
    if (IS_LATENT || team < TEAMS - KEY_TEAMS) return;
    Address v = headOf(p.v, V_BATCH_STRIDE, kvHead, V_HEAD_STRIDE, V_TYPE);
    [[dont_unroll]] for (uint each = TEAMS - 1 - team; each <= token; each += KEY_TEAMS) {
        Address value = rowAddress(v, each, V_TOKEN_STRIDE, V_TYPE);
        UNROLL for (uint i = 0; i < LANE_PIECES; i++)
            if (hasPiece(i)) takePiece(NEW_VALUE, each, pieceOf(i), loadEight(value, pieceOf(i), V_TYPE), filled);
    }
}
