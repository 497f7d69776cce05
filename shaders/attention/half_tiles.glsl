// Tiles of keys and values for the float16 kernels. The next tile waits in registers while this one is used.

// Rounding q or k to float16 would move each logit in proportion to its size. So an operand with more digits is split
// into a high part and a low one, which is what the rounding left. The two low parts' product is too small to matter.
layout(constant_id = 18) const bool Q_SPLIT = false;
layout(constant_id = 19) const bool K_SPLIT = false;
// Each value is the start of its key, in float16, so one tile serves as both.
layout(constant_id = 56) const bool V_IN_K = false;
// Whether a tile's values lie with a row for each column. Only attention_direct.comp can ask for that.
#ifndef TURNS_VALUES
#define TURNS_VALUES false
#endif

// The hidden zero is there because NVIDIA's compiler takes a number that is narrowed and widened again for itself.
uint lowPart(vec2 exact, uint high) {
    precise vec2 rest = exact - widenHalves(high | HIDDEN_ZERO);
    return packHalf2x16(rest);
}

uvec4 lowPart(Eight exact, uvec4 high) {
    return uvec4(lowPart(exact[0].xy, high.x), lowPart(exact[0].zw, high.y),
                 lowPart(exact[1].xy, high.z), lowPart(exact[1].zw, high.w));
}

// Either part of a piece of q.
uvec4 narrowQuery(DensePiece bits, float gain, bool isLow) {
    uvec4 high = decodeKv(bits, 0, Q_TYPE, gain);
    return isLow ? lowPart(widenKv(bits, 0, Q_TYPE, gain), high) : high;
}

const uint K_PIECES = (D + 15) / 16 * 2, V_PIECES = V_PART / 8;  // in a row of the tile
// One load brings a piece of a dense row, or a chunk of a quantized one.
const uint K_ROW_LOADS = K_TYPE >= Q8_0 ? K_PIECES / 4 : K_PIECES;
const uint V_ROW_LOADS = V_TYPE >= Q8_0 ? V_PIECES / 4 : V_PIECES;
const uint K_LOADS = (TILE_KEYS * K_ROW_LOADS + THREADS - 1) / THREADS;
const uint V_LOADS = V_IN_K ? 0 : (TILE_KEYS * V_ROW_LOADS + THREADS - 1) / THREADS;

struct Loaded { DensePiece bits; uint side; };  // a chunk's low and high fields are `front` and `back`

shared uvec2 subgroupExponents[THREADS / 4];

Loaded nextKeys[K_LOADS], nextValues[V_IN_K ? 1 : V_LOADS];

// The row of the tile that one of this invocation's loads is from, and its place in that row.
uvec2 placeOf(uint invocation, uint load, uint rowLoads, bool goesDown) {
    uint rows = goesDown ? 8 : 1, span = rows * rowLoads;
    bool even = THREADS % span == 0;
    uint index = invocation + (even ? 0 : load * THREADS);
    return uvec2(index / span * rows + index % rows + (even ? load * (THREADS / rowLoads) : 0),
                 index / rows % rowLoads);
}

// Neighbours take chunks of different rows, which then go to different banks.
uvec2 keyPlace(uint load) { return placeOf(gl_LocalInvocationIndex, load, K_ROW_LOADS, isQuantized(K_TYPE)); }

// Values are turned by lanes that hold the same piece of different rows.
uvec2 valuePlace(uint load) {
    uint invocation = TURNS_VALUES ? gl_SubgroupID * gl_SubgroupSize + gl_SubgroupInvocationID : gl_LocalInvocationIndex;
    return placeOf(invocation, load, V_ROW_LOADS, TURNS_VALUES || isQuantized(V_TYPE));
}

bool inTile(uvec2 place, uint rowLoads) { return TILE_KEYS * rowLoads % THREADS == 0 || place.x < TILE_KEYS; }

Loaded fetchLoad(Head head, uint key, uint at, uint width, uint type) {
    if (!isQuantized(type)) return Loaded(fetchKv(head, key, at, width, type), 0);
    KvChunk chunk = findChunk(head.start, quantizedRow(head, key), min(at, width / 32 - 1), width, type);
    DensePiece bits =
        DensePiece(loadField(chunk.low, chunk.slot, 16), loadField(chunk.high, chunk.slot, highBytes(type)));
    return Loaded(bits, loadField(chunk.side, chunk.slot, sideBytes(type)).x);
}

DensePiece pieceOf(Loaded loaded, uint i, uint type) {
    uvec4 words = uvec4(loaded.bits.front[i], loaded.bits.back[wordOfPiece(i, highBytes(type))], loaded.side, 0);
    return isQuantized(type) ? DensePiece(words, uvec4(0)) : loaded.bits;
}

// Loads that name the same key share one look at the block table. Rows past the tile are fetched, but never staged.
uint grainOf(uint firstKey, uint row) { return firstKey + (GRAIN == TILE_KEYS ? 0 : row / GRAIN * GRAIN); }

void fetchKeyLoad(uint firstKey, uint load) {
    uvec2 place = keyPlace(load);
    nextKeys[load] = fetchLoad(keysAt(grainOf(firstKey, place.x)), firstKey + place.x, place.y, D, K_TYPE);
}

void fetchValueLoad(uint firstKey, uint load) {
    uvec2 place = valuePlace(load);
    uint first = DV > V_PART ? tile.column / V_PART * V_ROW_LOADS : 0;
    nextValues[load] =
        fetchLoad(valuesAt(grainOf(firstKey, place.x)), firstKey + place.x, first + place.y, DV, V_TYPE);
}

// Only for a workgroup that has some keys.
void fetchTiles(uint firstKey) {
    EACH_OF_16(load, K_LOADS, fetchKeyLoad(firstKey, load))
    EACH_OF_16(load, V_LOADS, fetchValueLoad(firstKey, load))
}

void fetchFirstTiles() {
    const Loaded NOTHING = Loaded(ZERO_PIECE, 0);
    EACH_OF_16(load, K_LOADS, nextKeys[load] = NOTHING)
    EACH_OF_16(load, V_LOADS, nextValues[load] = NOTHING)
    if (FETCHES_AHEAD && tile.keyFirst < tile.keyEnd) fetchTiles(tile.keyFirst);
}

// A barrier goes between this and `agreeOnExponents`.
void publishExponents() {
    if (!KV_SCALED) return;
    vec2 peaks = vec2(0);
    EACH_OF_16(load, K_LOADS, peaks.x = max(peaks.x, kvPeak(pieceOf(nextKeys[load], 0, K_TYPE), K_TYPE)))
    EACH_OF_16(load, V_LOADS, peaks.y = max(peaks.y, kvPeak(pieceOf(nextValues[load], 0, V_TYPE), V_TYPE)))
    uvec2 exponents = uvec2(subgroupMax(exponentOf(peaks.x)), subgroupMax(exponentOf(peaks.y)));
    if (subgroupElect()) subgroupExponents[gl_SubgroupID] = exponents;
}

// Returns as `adoptExponents` does.
float agreeOnExponents() {
    if (!KV_SCALED) return 1;
    uvec2 exponents = uvec2(0);
    for (uint i = 0; i < THREADS / gl_SubgroupSize; i++) exponents = max(exponents, subgroupExponents[i]);
    return adoptExponents(exponents);
}

#ifdef SHARED_TILES

#ifndef VALUE_ROW
#define VALUE_ROW(key) (key)
#endif

// A key's low parts follow its high ones. One spare piece keeps rows in different banks.
const uint K_PITCH = (K_SPLIT ? 2 : 1) * K_PIECES + 1;
const uint TURNED_PITCH = TILE_KEYS / 8 + (V_PART > 256 ? 0 : 1);  // 32 KiB have no room for so many spare ones
const uint V_PITCH = V_IN_K ? K_PITCH : TURNS_VALUES ? TURNED_PITCH : V_PIECES + 1;
// With one buffer the values replace the keys: two more barriers, but twice as many workgroups fit on a unit.
layout(constant_id = 31) const bool ONE_BUFFER = false;
const uint KEYS_END = TILE_KEYS * K_PITCH, VALUES_AT = ONE_BUFFER ? 0 : KEYS_END;
const uint VALUES_END = VALUES_AT + (TURNS_VALUES ? V_PART : TILE_KEYS) * V_PITCH;
shared uvec4 kvTile[KEYS_END > VALUES_END ? KEYS_END : VALUES_END];

const uint K_LOAD_PIECES = K_PIECES / K_ROW_LOADS, V_LOAD_PIECES = V_PIECES / V_ROW_LOADS;

void stageKeyPiece(uint at, DensePiece bits, uint i) {
    uvec4 high = decodeKv(bits, i, K_TYPE, gainOf(kExponent));
    kvTile[at] = high;
    if (K_SPLIT) kvTile[at + K_PIECES] = lowPart(widenKv(bits, i, K_TYPE, gainOf(kExponent)), high);
}

void stageKeyLoad(uint load) {
    uvec2 place = keyPlace(load);
    if (!inTile(place, K_ROW_LOADS)) return;
    EACH_OF_4(i, K_LOAD_PIECES,
              stageKeyPiece(place.x * K_PITCH + place.y * K_LOAD_PIECES + i, pieceOf(nextKeys[load], i, K_TYPE), i))
}

// Two lanes hold keys that share a word. They trade halves, so that each has whole words of four columns.
void stageTurned(uvec2 place, uint piece, uvec4 own) {
    const uint TWIN = VALUE_ROW(1u) == 1 ? 1 : VALUE_ROW(2u) == 1 ? 2 : 4;
    uint key = VALUE_ROW(place.x);
    bool isOdd = key % 2 == 1;
    uvec2 taken = subgroupShuffleXor(isOdd ? own.xy : own.zw, TWIN);
    uvec2 even = isOdd ? taken : own.xy, odd = isOdd ? own.zw : taken;
    uvec4 words = uvec4(even & 0xFFFFu | odd << 16, even >> 16 | odd & 0xFFFF0000u).xzyw;
    uint first = VALUES_AT + (8 * piece + key % 2 * 4) * V_PITCH + key / 8;
    if (!inTile(place, V_ROW_LOADS)) return;
    UNROLL for (uint i = 0; i < 4; i++) kvTile[first + i * V_PITCH][key / 2 % 4] = words[i];
}

uvec4 valuePiece(uint load, uint i) {
    return decodeKv(pieceOf(nextValues[load], i, V_TYPE), i, V_TYPE, gainOf(vExponent));
}

void stageValueLoad(uint load) {
    uvec2 place = valuePlace(load);
    uint first = place.y * V_LOAD_PIECES;
    bool isNeeded = inTile(place, V_ROW_LOADS);
    if (TURNS_VALUES) {
        EACH_OF_4(i, V_LOAD_PIECES, stageTurned(place, first + i, isNeeded ? valuePiece(load, i) : uvec4(0)))
    } else if (isNeeded) {
        EACH_OF_4(i, V_LOAD_PIECES, kvTile[VALUES_AT + VALUE_ROW(place.x) * V_PITCH + first + i] = valuePiece(load, i))
    }
}

void advanceValues(uint firstKey) {
    EACH_OF_16(load, V_LOADS, stageValueLoad(load); if (FETCHES_AHEAD) fetchValueLoad(firstKey + TILE_KEYS, load))
}

// Puts the keys from `firstKey` in shared memory, and starts on the next. Returns as `adoptExponents` does.
float readyKeys(uint firstKey) {
    if (!FETCHES_AHEAD) fetchTiles(firstKey);
    publishExponents();
    barrier();
    float shrink = agreeOnExponents();
    EACH_OF_16(load, K_LOADS, stageKeyLoad(load); if (FETCHES_AHEAD) fetchKeyLoad(firstKey + TILE_KEYS, load))
    if (!ONE_BUFFER) advanceValues(firstKey);
    barrier();
    return shrink;
}

void readyValues(uint firstKey) {
    if (!ONE_BUFFER) return;
    barrier();
    if (V_IN_K) return;
    advanceValues(firstKey);
    barrier();
}

#endif
