// The part of matmul_direct.comp for WEIGHED routing, which saves a token the pass of weigh_experts.comp.
// The tile's own rows are one token's pairs. Each slice multiplies one of them by its expert, and weighs the result,
// so the sum over the slices is the sum over the experts.

layout(constant_id = 17) const uint WEIGHT_TYPE = F32;
#define ROUTER_WEIGHTS p.xExponents  // which a kernel that narrows its own rows does not need

const uint WEIGHED = SORTED + 1;
const bool WEIGHS = ROUTING == WEIGHED;
const uint K_SLICES = WEIGHS ? SLICES / PEAK_ROWS : SLICES;  // those that take turns at one row of x

float pairWeight = 0, pairBiases[LANE_ROWS];

uint slicePair() { return min(slice / K_SLICES, tile.rows - 1); }

void takeExpert() {
    uint pair = tile.yRow + slicePair();
    placeTile(Words(p.routes).at[pair], tile.column / TILE_N, 0);
    tile.blank = tile.blank || slice / K_SLICES >= tile.rows;
    pairWeight = loadOne(ROUTER_WEIGHTS, pair, WEIGHT_TYPE);
}

float pairBias(uint column) {
    bool adds = WEIGHS && BIAS_TYPE != ABSENT && slice % K_SLICES == 0;
    return adds ? loadOne(BIASES, min(tile.column + column, p.n - 1), BIAS_TYPE) : 0;
}

// For the lane's row `r` of the weights, which was scaled by `gain`. A dropped pair's weight may be anything.
float weighedSum(float sum, uint r, float gain) {
    int shift = xShifts[slicePair()] + 127 - int(exponentOf(gain));
    return tile.blank ? 0 : pairWeight * (unscaleResult(sum, shift) + pairBiases[r]);
}

void finishWeighedFour(uint j, vec4 total) {
    tile.blank = true;  // the total is no one expert's, so it takes no further bias
    finishFour(tile.yRow / p.m, tile.column + j, total);
}
