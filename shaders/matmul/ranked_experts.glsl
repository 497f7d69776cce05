// Finds a pair's expert from the router's scores, so that a product of one token need not wait for router.comp.
// Both compare the same bits, and give ties to the lower index, so they agree.
// A kernel defines LEAST_LANES, of a subgroup, before it includes this file.
#include "lib/score_keys.glsl"

layout(constant_id = 18) const uint RANKED = 0;  // if not 0, `p.routes` has so many float32 scores for each token
layout(constant_id = 19) const uint TOP = 1;

const uint LANE_SCORES = (RANKED + LEAST_LANES - 1) / LEAST_LANES;

uint laneExpert(uint i) { return i * LEAST_LANES + gl_SubgroupInvocationID % LEAST_LANES; }

// Each subgroup finds it for itself, which needs no barrier.
void placeRankedTile() {
    uint keys[LANE_SCORES + 1], pair = tile.yRow % p.batches, found = 0;
    UNROLL for (uint i = 0; i < LANE_SCORES; i++) {
        float score = loadOne(p.routes, pair / TOP * RANKED + min(laneExpert(i), RANKED - 1), F32);
        keys[i] = laneExpert(i) < RANKED ? keyOf(score) : 0;
    }
    [[dont_unroll]] for (uint place = 0; place <= pair % TOP; place++) {
        uint best = 0, first = RANKED;
        UNROLL for (uint i = 0; i < LANE_SCORES; i++) best = max(best, keys[i]);
        best = subgroupMax(best);
        UNROLL for (uint i = 0; i < LANE_SCORES; i++) first = keys[i] == best ? min(first, laneExpert(i)) : first;
        found = ~subgroupMax(~first);
        UNROLL for (uint i = 0; i < LANE_SCORES; i++) keys[i] = laneExpert(i) == found ? 0 : keys[i];
    }
    placeTile(found, tile.column / TILE_N, tile.yRow / p.batches);
}
