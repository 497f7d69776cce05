// What the attention kernels share: which rows and keys a workgroup owns, what happens to a score before the
// softmax, and how a row ends. A kernel defines TILE_ROWS, TILE_KEYS and SLICES before it includes this file.
// The query heads of one KV head share a tile: row r is query r / GROUP of head r % GROUP in the group.

layout(constant_id = 20) const uint D = 128;  // both are multiples of 8
layout(constant_id = 21) const uint DV = 128;
layout(constant_id = 22) const uint V_PART = 128;  // wider values are shared out among workgroups
layout(constant_id = 23) const uint GROUP = 1;
layout(constant_id = 24) const uint Q_TYPE = F16;
layout(constant_id = 25) const uint K_TYPE = F16;
layout(constant_id = 26) const uint V_TYPE = F16;
layout(constant_id = 27) const uint MASK_TYPE = ABSENT;  // U8 is a boolean mask
layout(constant_id = 28) const bool HAS_SOFTCAP = false;
layout(constant_id = 29) const bool HAS_ALIBI = false;
// Not tests of their addresses: lavapipe may load from a null one before it has taken the branch.
layout(constant_id = 32) const bool HAS_LENGTHS = false;
layout(constant_id = 33) const bool HAS_SINKS = false;
layout(constant_id = 35) const bool HAS_RANGES = false;  // from mask_ranges.comp
layout(constant_id = 30) const bool PARTIAL = false;  // attention_merge.comp finishes the rows
layout(constant_id = 36) const bool SCHEDULED = false;  // attention_schedule.comp has shared out the work
layout(constant_id = 38) const bool RAGGED = false;  // and not scheduled: `schedule` holds the queries' offsets
layout(constant_id = 37) const uint PAGE = 0;  // in keys; 0 if there is no block table
layout(constant_id = 55) const uint RING = 0;  // if not 0, key t lies in row t % RING
// Without it, keys and values are fetched only when they are needed, and other workgroups fill the wait.
layout(constant_id = 57) const bool FETCHES_AHEAD = true;

// Mesa unrolls short loops unasked, and then starts all their loads at once, which Intel's registers cannot hold.
#ifdef FOR_AMD_OR_INTEL
#define ROLLED [[dont_unroll]]
#else
#define ROLLED
#endif

const uint V_PARTS = (DV + V_PART - 1) / V_PART;

// Strides are along batch, head, row and, for the mask, key. They count elements, but rows for quantized k and v.
layout(buffer_reference, buffer_reference_align = 16) restrict readonly buffer Table {
    uvec4 qStrides, kStrides, vStrides, outStrides, maskStrides;
    uint batches, kvHeads, queries, keys;
    uint splits, kFirstRow, vFirstRow, slopeStride;
    int reachLeft, reachRight;  // how far from its own position a query sees
    uint upperLeft;             // positions count from the first key, not back from the last
    float scale, softcap;
    uint pages, tableStride, items;
};

layout(push_constant) uniform Arguments {
    Address q, k, v, result, lse, mask, ranges, lengths, slopes, sinks, blockTable, schedule, parts, softmaxes, table;
    Address deferrals;  // for second_pass.glsl
} p;
#define t Table(p.table)

#include "attention/kv_formats.glsl"
#include "attention/schedule.glsl"
#include "attention/softmax.glsl"

struct Head { Address start; uint rowStep, firstRow, pageStride; };  // a step counts bytes, or quantized rows
struct Pages { Address row, zeros; uint count; };  // the row is this sequence's, of the block table

struct Tile {
    uint batch, kvHead, firstRow, rows, column, split, splits;
    uint firstQuery, firstPart;  // of this sequence, among all
    int keyStart, keys;     // this sequence's keys are [keyStart, keys)
    int shift;              // a query's position less its place in the sequence
    uint keyFirst, keyEnd;  // this split's keys
    int plainFirst, plainEnd;  // every row sees these keys
    float scale;
    Head k, v;
    Pages pages;
};
Tile tile;

struct Query {
    uint head, index;
    int position, first, end;  // it sees keys [first, end)
};

// Rows past the last repeat it.
Query queryOf(uint row) {
    row = tile.firstRow + min(row, tile.rows - 1);
    int position = int(row / GROUP) + tile.shift;
    return Query(tile.kvHead * GROUP + row % GROUP, tile.firstQuery + row / GROUP, position,
                 max(position - t.reachLeft, tile.keyStart), max(min(position + t.reachRight + 1, tile.keys), 0));
}

uint64_t offsetOf(uvec4 strides, uint head, uint row) {
    return uint64_t(tile.batch) * strides.x + uint64_t(head) * strides.y + uint64_t(row) * strides.z;
}

Head findHead(Address array, uvec4 strides, uint firstRow, uint type) {
    uint64_t offset = PAGE > 0 ? uint64_t(tile.kvHead) * strides.y : offsetOf(strides, tile.kvHead, 0);
    if (isQuantized(type)) return Head(array, 1, firstRow + uint(offset), strides.x);
    return Head(array + offset * sizeOf(type), strides.z * sizeOf(type), 0, strides.x);
}

#include "attention/pages.glsl"

// Every sequence has the same queries and splits.
bool takeEvenShare(uint index, uint rowTiles) {
    tile.splits = t.splits;
    tile.split = takeDigit(index, t.splits);
    // Under a causal mask the last rows have the most keys, so they start first.
    tile.firstRow = (rowTiles - 1 - takeDigit(index, rowTiles)) * TILE_ROWS;
    tile.batch = min(index, t.batches - 1);
    tile.rows = min(TILE_ROWS, t.queries * GROUP - tile.firstRow);
    tile.firstQuery = tile.firstPart = tile.keyStart = 0;
    tile.keys = HAS_LENGTHS ? clamp(int(Words(p.lengths).at[tile.batch]), 0, int(t.keys)) : int(t.keys);
    tile.shift = t.upperLeft != 0 ? 0 : tile.keys - int(t.queries);
    return index < t.batches;
}

// As attention_schedule.comp would list it, if it split the keys of every sequence alike.
Item findItem(uint index) {
    uint split = takeDigit(index, t.splits), firstQuery = 0;
    Item item = NO_ITEM;
    for (uint s = 0; s < t.batches + 2; s++) {
        uint stated = uint(clamp(int(Words(p.schedule).at[min(s, t.batches)]), 0, int(t.queries)));
        uint queries = (s > t.batches ? t.queries : max(stated, firstQuery)) - firstQuery;
        uint tiles = ceilDiv(queries * GROUP, TILE_ROWS);
        if (index < tiles) item = Item(s, index * t.splits + split, t.splits, 0, firstQuery, queries, 0, 0);
        index -= tiles;  // which wraps once the item is found
        firstQuery += queries;
    }
    uint batch = clamp(item.batch, 1, t.batches) - 1;
    uint keys = HAS_LENGTHS ? uint(clamp(int(Words(p.lengths).at[batch]), 0, int(t.keys))) : t.keys;
    item.keyEnd = item.batch == batch + 1 ? keys : 0;  // the queries before and after the sequences have none
    item.batch = item.batch == NO_SEQUENCE ? NO_SEQUENCE : batch;
    return item;
}

bool takeItem(uint index) {
    Item item = RAGGED ? findItem(index) : Items(p.schedule).at[min(index, t.items - 1)];
    uint rows = item.queries * GROUP;
    tile.splits = item.splits;
    tile.split = takeDigit(item.number, item.splits);
    tile.firstRow = (ceilDiv(rows, TILE_ROWS) - 1 - item.number) * TILE_ROWS;
    tile.batch = min(item.batch, t.batches - 1);
    tile.rows = min(TILE_ROWS, rows - tile.firstRow);
    tile.firstQuery = item.firstQuery;
    tile.firstPart = item.firstPart;
    tile.keyStart = int(item.keyStart);
    tile.keys = int(item.keyEnd);
    tile.shift = t.upperLeft != 0 ? tile.keyStart : tile.keys - int(item.queries);
    return index < t.items && item.batch != NO_SEQUENCE;
}

// False for a workgroup past the end. It sets every field even then: NVIDIA's driver 580 can lose a spilled value
// that some path leaves unset (docs/devices.md).
bool findTile(uint index) {
    uint rowTiles = ceilDiv(t.queries * GROUP, TILE_ROWS);
    tile.column = takeDigit(index, V_PARTS) * V_PART;
    tile.kvHead = takeDigit(index, t.kvHeads);
    bool hasWork = SCHEDULED || RAGGED ? takeItem(index) : takeEvenShare(index, rowTiles);
    tile.scale = t.scale;
    tile.pages = findPages();
    tile.k = findHead(p.k, t.kStrides, t.kFirstRow, K_TYPE);
    tile.v = findHead(p.v, t.vStrides, t.vFirstRow, V_TYPE);

    // The splits are cut here, because the lengths are known only on the device.
    Query top = queryOf(0), bottom = queryOf(TILE_ROWS - 1);
    if (HAS_RANGES) {
        uint plane = t.maskStrides.x == 0 ? 0 : tile.batch;
        ivec4 ranges = ivec4(Words4(p.ranges).at[plane * rowTiles + tile.firstRow / TILE_ROWS]);
        top.first = max(top.first, ranges.x);
        bottom.end = min(bottom.end, ranges.y);
        bottom.first = max(bottom.first, ranges.z);
        top.end = min(top.end, ranges.w);
    }
    if (PAGE > 0) top.first -= top.first % int(GRAIN);
    uint share = ceilDiv(ceilDiv(uint(max(bottom.end - top.first, 0)), TILE_KEYS), tile.splits) * TILE_KEYS;
    tile.keyFirst = top.first + tile.split * share;
    tile.keyEnd = min(tile.keyFirst + share, uint(bottom.end));
    tile.plainFirst = bottom.first;
    tile.plainEnd = top.end;
    return hasWork;
}

Address queryAddress(uint row) {
    Query query = queryOf(row);
    return p.q + offsetOf(t.qStrides, query.head, query.index) * sizeOf(Q_TYPE);
}

#include "attention/ranges.glsl"

// Whether `adjustScore` would change any score of these keys.
bool needsAdjusting(uint firstKey, uint count) {
    return (MASK_TYPE != ABSENT && !HAS_RANGES) || HAS_SOFTCAP || HAS_ALIBI || lacksPages(firstKey, count)
           || int(firstKey) < tile.plainFirst || int(firstKey + count) > tile.plainEnd;
}

float adjustScore(float score, Query query, uint key) {
    if (int(key) < query.first || int(key) >= query.end || lacksPages(key, 1)) return MINUS_INFINITY;
    if (HAS_SOFTCAP) score = capped(score, t.softcap);
    if (HAS_ALIBI)
        score -= loadOne(p.slopes, tile.batch * t.slopeStride + query.head, F32) * abs(query.position - int(key));
    if (MASK_TYPE == ABSENT) return score;
    Address row = p.mask + offsetOf(t.maskStrides, query.head, query.index) * sizeOf(MASK_TYPE);
    float mask = loadOne(row, key * t.maskStrides.w, MASK_TYPE);
    return MASK_TYPE != U8 ? score + mask : mask != 0 ? score : MINUS_INFINITY;
}

// Where a row's values go, and the factor that turns its weighted sums into them.
struct RowEnd { Address values; float factor; };
const Address NOWHERE = 0;

// A schedule splits the keys of only some sequences.
bool isPartial() { return PARTIAL && (!SCHEDULED || tile.splits * SLICES > 1); }

// One invocation of each row must be its `writer`.
RowEnd finishRow(uint row, uint slice, Softmax softmax, bool writer) {
    Query query = queryOf(row);
    uint heads = t.kvHeads * GROUP, plane = (SCHEDULED || RAGGED) && t.outStrides.x == 0 ? 0 : tile.batch;
    uint64_t flatRow = (uint64_t(plane) * heads + query.head) * t.queries + query.index;
    writer = writer && row < tile.rows;
    if (LATE_SCALE && softmax.top != LOWEST) softmax.top *= scoreUnit();
    if (isPartial()) {
        uint64_t partRow = SCHEDULED ? uint64_t(query.index - tile.firstQuery) * heads + query.head : flatRow;
        uint64_t part = uint64_t(tile.firstPart) * heads + (partRow * tile.splits + tile.split) * SLICES + slice;
        // A part with no keys must not set the scale of the others.
        vec4 facts = vec4(softmax.top, softmax.sum, shiftOf(softmax.sum == 0 ? NO_VALUES : vExponent), 0);
        if (writer) Words4Out(p.softmaxes + part * V_PARTS * 16).at[tile.column / V_PART] = floatBitsToUint(facts);
        return RowEnd(row < tile.rows ? p.parts + part * DV * 4 : NOWHERE, shareOf(softmax.top, softmax));
    }
    Softmax whole = HAS_SINKS ? withSink(softmax, loadOne(p.sinks, query.head, F32)) : softmax;
    if (writer && tile.column == 0 && p.lse != 0) storeOne(p.lse + flatRow * 4, 0, F32, logSumOf(whole));
    Address values = p.result + offsetOf(t.outStrides, query.head, query.index) * sizeOf(Q_TYPE);
    return RowEnd(row < tile.rows ? values : NOWHERE, shareOf(softmax.top, whole));
}

// A part stays scaled, for attention_merge.comp.
float finalValue(float sum, float factor) {
    precise float mean = sum * factor;
    return V_SCALED && !isPartial() ? unscaleResult(mean, shiftOf(vExponent)) : mean;
}

void storeSum(RowEnd end, uint column, float sum) {
    if (end.values == NOWHERE || column >= V_PART || tile.column + column >= DV) return;
    if (isPartial()) storeOne(end.values, tile.column + column, F32, finalValue(sum, end.factor));
    else storeOne(end.values, tile.column + column, Q_TYPE, finalValue(sum, end.factor));
}

// `column` is even, and counts within this workgroup's part.
void storeSums(RowEnd end, uint column, vec2 sums) {
    if (end.values == NOWHERE || column >= V_PART || tile.column + column >= DV) return;
    uint at = (tile.column + column) / 2;
    vec2 values = vec2(finalValue(sums.x, end.factor), finalValue(sums.y, end.factor));
    if (isPartial() || Q_TYPE == F32) Words2Out(end.values).at[at] = floatBitsToUint(values);
    else WordsOut(end.values).at[at] = narrowTwo(values, Q_TYPE);
}

#include "attention/kv_reads.glsl"
#include "attention/second_pass.glsl"
