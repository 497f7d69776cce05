#version 460
// Cuts sequences of any lengths into items of about equal work, so that one long one does not hold up the rest.
// One workgroup does it all; an invocation takes a run of the sequences.
#include "lib/common.glsl"
#include "attention/schedule.glsl"

layout(constant_id = 1) const bool HAS_LENGTHS = false;
layout(constant_id = 2) const bool RAGGED = false;
layout(constant_id = 3) const bool PACKED_KEYS = false;  // each sequence's follow those of the one before

layout(push_constant) uniform Arguments {
    Address offsets, lengths, schedule, merges;
    uint batches, queries, keys, mostSeen;  // a tile of rows sees no more keys than the last
    uint group, tileRows, tileKeys, slices;
    uint items, pieces, leastShare;  // the work is cut into at most `pieces` whole shares
} p;

shared u64vec4 scanned[THREADS];

// The highest x, and the sums of the rest.
u64vec4 joined(u64vec4 a, u64vec4 b) { return u64vec4(max(a.x, b.x), a.yzw + b.yzw); }

// What comes before this invocation's own, and the whole.
u64vec4 scan(u64vec4 own, out u64vec4 whole) {
    uint me = gl_LocalInvocationIndex;
    barrier();
    scanned[me] = own;
    for (uint span = 1; span < THREADS; span *= 2) {
        barrier();
        if (me >= span) own = joined(own, scanned[me - span]);
        barrier();
        scanned[me] = own;
    }
    barrier();
    whole = scanned[THREADS - 1];
    return me == 0 ? u64vec4(0) : scanned[me - 1];
}

// In a ragged batch, the queries before the first offset and after the last are two more sequences, with no keys.
uint sequences() { return p.batches + (RAGGED ? 2 : 0); }
bool isPadding(uint s) { return RAGGED && (s == 0 || s > p.batches); }
uint batchOf(uint s) { return RAGGED ? clamp(s, 1, p.batches) - 1 : s; }

uint statedEnd(uint s) {
    return s > p.batches ? p.queries : uint(clamp(int(Words(p.offsets).at[min(s, p.batches)]), 0, int(p.queries)));
}

uint statedKeys(uint s) {
    uint stated = HAS_LENGTHS ? uint(clamp(int(Words(p.lengths).at[batchOf(s)]), 0, int(p.keys))) : p.keys;
    return isPadding(s) ? 0 : stated;
}

// Takes the ends of the earlier sequences' queries and keys, and moves them on. Offsets that fall back count as level.
Item nextSequence(uint s, inout u64vec4 ends) {
    uint firstQuery = RAGGED ? uint(ends.x) : 0, endQuery = RAGGED ? max(statedEnd(s), firstQuery) : p.queries;
    uvec2 keys = uvec2(0, statedKeys(s));
    if (PACKED_KEYS && HAS_LENGTHS) keys = uvec2(min(ends.yy + keys, u64vec2(p.keys)));
    if (PACKED_KEYS && !HAS_LENGTHS && !isPadding(s)) keys = uvec2(firstQuery, endQuery);
    ends.xy = u64vec2(endQuery, ends.y + statedKeys(s));
    return Item(batchOf(s), 0, 1, 0, firstQuery, endQuery - firstQuery, keys.x, keys.y);
}

uint tilesOf(Item item) { return ceilDiv(item.queries * p.group, p.tileRows); }
uint keysSeen(Item item) { return min(item.keyEnd - item.keyStart, p.mostSeen); }
uint splitsOf(Item item, uint share) { return max(ceilDiv(keysSeen(item), share), 1); }

// In y, z and w: its items, its queries to merge, and their parts.
u64vec4 needsOf(Item item, uint share) {
    uint splits = splitsOf(item, share), merged = splits * p.slices > 1 ? item.queries : 0;
    return u64vec4(0, tilesOf(item) * splits, merged, merged * splits * p.slices);
}

void writeSequence(Item item, uint share, uvec4 first, uvec4 needs) {
    item.splits = splitsOf(item, share);
    item.firstPart = first.w;
    for (; item.number < needs.y; item.number++) Items(p.schedule).at[first.y + item.number] = item;
    uint parts = item.splits * p.slices;
    for (uint i = 0; i < needs.z; i++)
        Merges(p.merges).at[first.z + i] =
            Merge(RAGGED ? 0 : item.batch, item.firstQuery + i, first.w + i * parts, parts);
}

void main() {
    if (groupIndex() > 0) return;
    uint me = gl_LocalInvocationIndex, run = ceilDiv(sequences(), THREADS);
    uint first = min(me * run, sequences()), end = min(first + run, sequences());
    u64vec4 own = u64vec4(0), starts = own, ends, whole;
    if (RAGGED) {
        for (uint s = first; s < end; s++) own = joined(own, u64vec4(statedEnd(s), statedKeys(s), 0, 0));
        starts = scan(own, whole);
    }

    own = u64vec4(0);
    ends = starts;
    for (uint s = first; s < end; s++) {
        Item item = nextSequence(s, ends);
        own.y += uint64_t(tilesOf(item)) * keysSeen(item);
    }
    scan(own, whole);
    uint even = uint(min((whole.y + p.pieces - 1) / p.pieces, uint64_t(p.keys)));
    uint share = ceilDiv(max(even, p.leastShare), p.tileKeys) * p.tileKeys;

    own = u64vec4(0);
    ends = starts;
    for (uint s = first; s < end; s++) own += needsOf(nextSequence(s, ends), share);
    u64vec4 taken = scan(own, whole);

    ends = starts;
    for (uint s = first; s < end; s++) {
        Item item = nextSequence(s, ends);
        u64vec4 needs = needsOf(item, share);
        writeSequence(item, share, uvec4(taken), uvec4(needs));
        taken += needs;
    }
    for (uint spare = uint(whole.y) + me; spare < p.items; spare += THREADS) Items(p.schedule).at[spare] = NO_ITEM;
    if (me == 0) Merges(p.merges).count = uint(whole.z);
}
