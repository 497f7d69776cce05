// Tiles of keys and values for the float16 kernels. The next tile waits in registers while this one is used.
// Formats other than F16 are scaled into its range (lib/exponents.glsl): each tile of keys by its own peak, and
// values by the highest peak so far, so that no pass over the cache is needed beforehand.

const uint K_PIECES = (D + 15) / 16 * 2, V_PIECES = V_PART / 8;  // in a row of the tile
const uint K_LOADS = (TILE_KEYS * K_PIECES + THREADS - 1) / THREADS;
const uint V_LOADS = (TILE_KEYS * V_PIECES + THREADS - 1) / THREADS;
const bool KV_SCALED = K_TYPE != F16 || V_TYPE != F16;

shared uvec2 subgroupExponents[THREADS / 4];

DensePiece nextKeys[K_LOADS], nextValues[V_LOADS];
uint kExponent = UNSCALED, vExponent = V_TYPE == F16 ? UNSCALED : 0;

// The row and piece of the tile that one of this invocation's loads brings.
uvec2 placeOf(uint load, uint rowPieces) {
    if (THREADS % rowPieces == 0)
        return uvec2(gl_LocalInvocationIndex / rowPieces + load * (THREADS / rowPieces), gl_LocalInvocationIndex % rowPieces);
    uint index = gl_LocalInvocationIndex + load * THREADS;
    return uvec2(index / rowPieces, index % rowPieces);
}

bool inTile(uvec2 place, uint rowPieces) { return TILE_KEYS * rowPieces % THREADS == 0 || place.x < TILE_KEYS; }

void fetchKeyLoad(uint firstKey, uint load) {
    uvec2 place = placeOf(load, K_PIECES);
    nextKeys[load] = inTile(place, K_PIECES) ? fetchKey(firstKey + place.x, place.y) : ZERO_PIECE;
}

void fetchValueLoad(uint firstKey, uint load) {
    uvec2 place = placeOf(load, V_PIECES);
    nextValues[load] = inTile(place, V_PIECES) ? fetchValue(firstKey + place.x, place.y) : ZERO_PIECE;
}

void fetchTiles(uint firstKey) {
    EACH_OF_16(load, K_LOADS, fetchKeyLoad(firstKey, load))
    EACH_OF_16(load, V_LOADS, fetchValueLoad(firstKey, load))
}

// A barrier goes between this and `agreeOnExponents`.
void publishExponents() {
    if (!KV_SCALED) return;
    vec2 peaks = vec2(0);
    EACH_OF_16(load, K_LOADS, peaks.x = max(peaks.x, kvPeak(nextKeys[load], K_TYPE)))
    EACH_OF_16(load, V_LOADS, peaks.y = max(peaks.y, kvPeak(nextValues[load], V_TYPE)))
    uvec2 exponents = uvec2(subgroupMax(exponentOf(peaks.x)), subgroupMax(exponentOf(peaks.y)));
    if (subgroupElect()) subgroupExponents[gl_SubgroupID] = exponents;
}

// Returns the factor by which the weighted sums so far must shrink, to match the values' new scale.
float agreeOnExponents() {
    if (!KV_SCALED) return 1;
    uvec2 exponents = uvec2(0, vExponent);
    for (uint i = 0; i < THREADS / gl_SubgroupSize; i++) exponents = max(exponents, subgroupExponents[i]);
    if (K_TYPE != F16) kExponent = exponents.x;
    if (V_TYPE == F16) return 1;
    float shrink = unscale(1, shiftOf(vExponent) - shiftOf(exponents.y));
    vExponent = exponents.y;
    return shrink;
}

// Turns a product of scaled q and k into a score.
float scoreScale(uint qExponent) { return unscale(t.scale, shiftOf(qExponent) + shiftOf(kExponent)); }

vec2 finalValues(vec2 sums, RowEnd end) { return sums * end.factor * powerOfTwo(shiftOf(vExponent)); }

// Of a whole row of q, by one invocation.
uint queryExponent(uint row) {
    float peak = 0;
    for (uint piece = 0; Q_TYPE != F16 && piece < D / 8; piece++)
        peak = max(peak, peakOf(loadEight(queryAddress(row), piece, Q_TYPE)));
    return Q_TYPE == F16 ? UNSCALED : exponentOf(peak);
}

#ifdef STAGED_TILES

const uint K_PITCH = K_PIECES + 1, V_PITCH = V_PIECES + 1;  // one spare piece keeps rows in different banks
shared uvec4 keyTile[TILE_KEYS * K_PITCH], valueTile[TILE_KEYS * V_PITCH];

void stageKeyLoad(uint load) {
    uvec2 place = placeOf(load, K_PIECES);
    if (inTile(place, K_PIECES))
        keyTile[place.x * K_PITCH + place.y] = decodeKv(nextKeys[load], place.y, K_TYPE, gainOf(kExponent));
}

void stageValueLoad(uint load) {
    uvec2 place = placeOf(load, V_PIECES);
    if (inTile(place, V_PIECES))
        valueTile[place.x * V_PITCH + place.y] = decodeKv(nextValues[load], tile.column / 8 + place.y, V_TYPE, gainOf(vExponent));
}

// Puts the tile at `firstKey` in shared memory, and starts on the next. Returns as `agreeOnExponents` does.
float advanceTiles(uint firstKey) {
    publishExponents();
    barrier();
    float shrink = agreeOnExponents();
    EACH_OF_16(load, K_LOADS, stageKeyLoad(load))
    EACH_OF_16(load, V_LOADS, stageValueLoad(load))
    fetchTiles(firstKey + TILE_KEYS);
    barrier();
    return shrink;
}

#endif
