// Where a key's row lies, with or without a block table. The keys of a page number out of range are hidden, and their
// loads go to zeros: any real page might hold NaN, which even a weight of 0 would spread.

// Tiles start on a multiple of this many keys, so that each such run of them is within one page.
const uint TILE_GRAIN = TILE_KEYS & (~TILE_KEYS + 1), GRAIN = PAGE > 0 && PAGE < TILE_GRAIN ? PAGE : TILE_GRAIN;
const uint ZEROS_AT = 256;  // in the table's memory, as in vkgemm/_plan/attention/calls.py

// Before any branch: lavapipe loads from the arguments even in one that it does not take, and at a wrong address.
Pages findPages() {
    return Pages(rowAddress(p.blockTable, tile.batch, t.tableStride, I32), p.table + ZEROS_AT, t.pages);
}

// A cache may hold anything after the tile's last key, so later keys repeat that one; they get no weight.
uint lastIfPast(uint key) { return min(key, tile.keyEnd - 1); }

uint rowOfKey(uint key) { return RING > 0 ? lastIfPast(key) % max(RING, 1) : lastIfPast(key) & (PAGE - 1); }

uint pageOf(uint key) { return Words(tile.pages.row).at[lastIfPast(key) / max(PAGE, 1)]; }

bool lacksPages(uint firstKey, uint count) {
    bool lacks = false;
    UNROLL for (uint i = 0; PAGE > 0 && i < count; i += GRAIN) lacks = lacks || pageOf(firstKey + i) >= tile.pages.count;
    return lacks;
}

Head onPage(Head head, uint type, uint key) {
    if (PAGE == 0) return head;
    uint page = pageOf(key);
    if (isQuantized(type)) head.firstRow += page * head.pageStride;
    else head.start = rowAddress(head.start, page, head.pageStride, type);
    bool exists = page < tile.pages.count;
    return Head(exists ? head.start : tile.pages.zeros, exists ? head.rowStep : 0, exists ? head.firstRow : 0, 0);
}

Head keysAt(uint key) { return onPage(tile.k, K_TYPE, key); }
Head valuesAt(uint key) { return onPage(tile.v, V_TYPE, key); }
